//! What the self-managed Secret holds, and when that changes.
//!
//! Each certificate has a CA of its own, whose key is thrown away. A rotation first adds the next
//! CA to the trusted ones, and serves the next certificate only once the API server knows it. The
//! old CA stays until the rotation after, so a replica that is slow to switch is still trusted.

use std::{collections::BTreeMap, time::SystemTime};

use jiff::{SignedDuration, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, PKCS_ECDSA_P256_SHA256,
};

use super::Pair;

/// Certificates start this early, for an API server whose clock is behind ours.
const BACKDATE: SignedDuration = SignedDuration::from_hours(1);
const PEM_START: &str = "-----BEGIN CERTIFICATE-----";

#[derive(Clone, PartialEq)]
pub struct Bundle {
    /// Each CA followed by its certificate, the newest last. The API server checks no signature on
    /// a certificate that is itself in the bundle, which saves a third of its work for a handshake.
    pub trusted: String,
    pub serving: Pair,
    pub next: Option<Pair>,
}

pub struct Issuer {
    pub host: String,
    pub lifetime: SignedDuration,
}

impl Bundle {
    /// `None` unless the Secret's data holds a usable pair and a CA.
    pub fn read(data: &BTreeMap<String, String>) -> Option<Self> {
        let pair = |name: &str| {
            let file = |extension: &str| data.get(&format!("{name}.{extension}")).cloned();
            let pair = Pair { cert: file("crt")?, key: file("key")? };
            pair.load().is_ok().then_some(pair)
        };
        let trusted = data.get("ca.crt").filter(|pem| pem.contains(PEM_START))?.clone();
        Some(Self { trusted, serving: pair("tls")?, next: pair("next") })
    }

    pub fn data(&self) -> BTreeMap<String, String> {
        let mut data = BTreeMap::from([("ca.crt".into(), self.trusted.clone())]);
        let next = self.next.iter().map(|next| ("next", next));
        for (name, pair) in next.chain([("tls", &self.serving)]) {
            data.insert(format!("{name}.crt"), pair.cert.clone());
            data.insert(format!("{name}.key"), pair.key.clone());
        }
        data
    }
}

impl Issuer {
    /// What the Secret should hold now. `is_known` says that the API server has had time to
    /// learn the stored CAs.
    pub fn advance(
        &self,
        stored: Option<Bundle>,
        is_known: bool,
        now: Timestamp,
    ) -> anyhow::Result<Bundle> {
        let left = |bundle: &Bundle| {
            bundle.serving.load().map_or(SignedDuration::ZERO, |(_, end)| now.duration_until(end))
        };
        Ok(match stored.filter(|bundle| left(bundle).is_positive()) {
            None => {
                let (trusted, serving) = self.issue(now)?;
                Bundle { trusted, serving, next: None }
            }
            Some(Bundle { trusted, next: Some(next), .. }) if is_known => {
                Bundle { trusted, serving: next, next: None }
            }
            Some(bundle @ Bundle { next: None, .. }) if left(&bundle) < self.lifetime / 3 => {
                let (ca, next) = self.issue(now)?;
                let last_two = bundle.trusted.rmatch_indices(PEM_START).nth(1);
                let current = &bundle.trusted[last_two.map_or(0, |(start, _)| start)..];
                Bundle { trusted: format!("{current}{ca}"), next: Some(next), ..bundle }
            }
            Some(unchanged) => unchanged,
        })
    }

    /// Returns the PEM to trust, and a P-256 pair. With RSA or P-384 a burst is slower, since
    /// most of its requests begin with a handshake.
    fn issue(&self, now: Timestamp) -> anyhow::Result<(String, Pair)> {
        let mut params = CertificateParams::default();
        params.not_before = SystemTime::from(now.checked_sub(BACKDATE)?).into();
        params.not_after = SystemTime::from(now.checked_add(self.lifetime)?).into();

        let mut ca = params.clone();
        ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        ca.distinguished_name.push(DnType::CommonName, format!("workload-spread CA of {now:.0}"));
        let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?)?;

        params.distinguished_name.push(DnType::CommonName, "spread-webhook");
        params.subject_alt_names = CertificateParams::new([self.host.clone()])?.subject_alt_names;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let cert = params.signed_by(&key, &ca)?.pem();
        Ok((ca.pem() + &cert, Pair { cert, key: key.serialize_pem() }))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rustls::{
        ClientConfig, NamedGroup, RootCertStore, SignatureScheme,
        pki_types::{CertificateDer, pem::PemObject},
    };
    use spread_shared::process::crypto;
    use tokio_rustls::TlsConnector;

    use super::*;
    use crate::tls::Identity;

    fn advance(stored: Option<&Bundle>, is_known: bool, day: i64) -> Bundle {
        let issuer =
            Issuer { host: "webhook.ns.svc".into(), lifetime: SignedDuration::from_hours(90 * 24) };
        let now = Timestamp::from_second((20_000 + day) * 86_400).unwrap();
        let bundle = issuer.advance(stored.cloned(), is_known, now).unwrap();
        assert!(Bundle::read(&bundle.data()) == Some(bundle.clone()));
        bundle
    }

    #[test]
    fn the_next_certificate_is_trusted_before_it_is_served() {
        let first = advance(None, false, 0);
        assert!(advance(Some(&first), true, 59) == first);

        let staged = advance(Some(&first), true, 61);
        assert!(staged.serving == first.serving && staged.trusted.starts_with(&first.trusted));
        assert!(advance(Some(&staged), false, 62) == staged);

        let second = advance(Some(&staged), true, 62);
        assert!(Some(&second.serving) == staged.next.as_ref() && second.trusted == staged.trusted);

        let third = advance(Some(&second), true, 122);
        assert_eq!(third.trusted.matches(PEM_START).count(), 4);
        assert!(!third.trusted.contains(&first.trusted));
    }

    #[tokio::test]
    async fn a_handshake_takes_the_curves_that_cost_the_api_server_least() {
        let issuer = Issuer { host: "webhook".into(), lifetime: SignedDuration::from_hours(1) };
        let (trusted, pair) = issuer.issue(Timestamp::now()).unwrap();
        let p256 = [SignatureScheme::ECDSA_NISTP256_SHA256];
        assert!(pair.load().unwrap().0.key.choose_scheme(&p256).is_some());

        let (identity, mut roots) = (Arc::new(Identity::default()), RootCertStore::empty());
        identity.set(&pair).unwrap();
        roots.add_parsable_certificates(
            CertificateDer::pem_slice_iter(trusted.as_bytes()).flatten(),
        );
        let client = ClientConfig::builder_with_provider(crypto().into());
        let client = client.with_safe_default_protocol_versions().unwrap();
        let client = TlsConnector::from(Arc::new(
            client.with_root_certificates(roots).with_no_client_auth(),
        ));
        let (near, far) = tokio::io::duplex(1 << 16);
        let (_, accepted) = tokio::try_join!(
            client.connect("webhook".try_into().unwrap(), near),
            identity.acceptor(None).unwrap().accept(far)
        )
        .unwrap();
        let group = accepted.get_ref().1.negotiated_key_exchange_group().unwrap();
        assert_eq!(group.name(), NamedGroup::X25519);
    }

    #[test]
    fn an_expired_or_damaged_bundle_is_replaced_at_once() {
        let first = advance(None, false, 0);
        assert!(advance(Some(&first), false, 91).serving != first.serving);

        let mut data = first.data();
        data.insert("tls.key".into(), advance(None, false, 0).serving.key);
        assert!(Bundle::read(&data).is_none());
    }
}
