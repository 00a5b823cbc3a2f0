//! What the `caBundle` of our webhook configurations should hold.
//!
//! The replicas of a rollout may have certificates from different sources. So a replica adds what
//! it needs and removes nothing, until it knows that no other replica needs anything else. We do this
//! for every source, because an injector such as cert-manager's would drop the old replicas' CA at once.

use std::collections::BTreeSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::{
    RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};
use serde_json::{Value, json};
use spread_core::json::items;
use spread_shared::process::crypto;

const PEM_START: &str = "-----BEGIN CERTIFICATE-----";
const PEM_END: &str = "-----END CERTIFICATE-----";
/// Version 0.1.0 of the chart uses this prefix of an entry's name where Helm keeps the `caBundle`, and
/// the annotation below where cert-manager does. We leave such a bundle alone, because after a
/// rollback to 0.1.0 nothing would undo our change.
const KEPT_BY_HELM: &str = "supplied-ca.";
const CERT_MANAGER: &str = "cert-manager.io/inject-ca-from";

/// What one replica needs the API server to trust.
pub struct Trust {
    /// In PEM.
    anchors: String,
    /// A supplied chain whose CA we were not told, and its host. Any bundle that verifies the chain will do.
    unanchored: Option<(String, String)>,
}

impl Trust {
    pub fn own(trusted: &str) -> Self {
        Self { anchors: trusted.into(), unanchored: None }
    }

    /// Trusts the CA if it has signed the chain. Otherwise it trusts the certificate itself, which the
    /// API server accepts in place of a CA.
    pub fn supplied(chain: &str, ca: &str, host: &str) -> Self {
        if verifies(ca, chain, host) {
            return Self::own(ca);
        }
        let leaf = certificates(chain).next().map(|(pem, _)| format!("{pem}\n"));
        Self { anchors: leaf.unwrap_or_default(), unanchored: Some((chain.into(), host.into())) }
    }

    /// The patches that give all entries of a configuration one bundle, which has what we need.
    pub fn repairs(&self, configuration: &Value, may_prune: bool) -> Vec<Value> {
        let bundle_of = |hook: &Value| {
            let found = hook["clientConfig"]["caBundle"].as_str().unwrap_or_default();
            String::from_utf8_lossy(&BASE64_STANDARD.decode(found).unwrap_or_default()).into_owned()
        };
        let mut bundles = BTreeSet::from_iter(own_entries(configuration).map(bundle_of));
        let found = if bundles.len() > 1 {
            let all = bundles.iter().flat_map(|bundle| certificates(bundle)).map(|(pem, _)| pem);
            BTreeSet::from_iter(all).into_iter().map(|pem| format!("{pem}\n")).collect()
        } else {
            bundles.pop_first().unwrap_or_default()
        };
        let wanted = self.amend(&found, may_prune).unwrap_or(found);
        let config = json!({"caBundle": BASE64_STANDARD.encode(&wanted)});
        let outdated = own_entries(configuration).filter(|hook| bundle_of(hook) != wanted);
        outdated.map(|hook| json!({"name": hook["name"], "clientConfig": config})).collect()
    }

    /// `None` if the bundle is right as it is.
    fn amend(&self, found: &str, may_prune: bool) -> Option<String> {
        let is_in =
            |bundle, der: &CertificateDer<'_>| certificates(bundle).any(|(_, one)| one == *der);
        let others = certificates(found).filter(|(_, der)| !is_in(&self.anchors, der));
        let others: String = others.map(|(pem, _)| format!("{pem}\n")).collect();
        if certificates(&self.anchors).all(|(_, der)| is_in(found, &der)) {
            return ((may_prune || others.is_empty()) && found != self.anchors)
                .then(|| self.anchors.clone());
        }
        let is_injected =
            self.unanchored.as_ref().is_some_and(|(chain, host)| verifies(found, chain, host));
        (!is_injected).then(|| others + &self.anchors)
    }
}

/// The entries whose `caBundle` is ours to keep.
pub fn own_entries(configuration: &Value) -> impl Iterator<Item = &Value> {
    let is_injected = configuration["metadata"]["annotations"][CERT_MANAGER].is_string();
    let is_helms =
        |hook: &Value| hook["name"].as_str().is_some_and(|name| name.starts_with(KEPT_BY_HELM));
    items(&configuration["webhooks"]).filter(move |hook| !is_injected && !is_helms(hook))
}

/// Each certificate that can be read, as it is written and in DER.
fn certificates(pem: &str) -> impl Iterator<Item = (&str, CertificateDer<'static>)> {
    pem.split_inclusive(PEM_END).filter_map(|part| {
        let block = &part[part.rfind(PEM_START)?..];
        Some((block, CertificateDer::from_pem_slice(block.as_bytes()).ok()?))
    })
}

fn verifies(bundle: &str, chain: &str, host: &str) -> bool {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(bundle).map(|(_, der)| der));
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), crypto().into());
    let chain = Vec::from_iter(certificates(chain).map(|(_, der)| der));
    match (verifier.build(), chain.split_first(), ServerName::try_from(host)) {
        (Ok(verifier), Some((leaf, rest)), Ok(host)) => {
            verifier.verify_server_cert(leaf, rest, &host, &[], UnixTime::now()).is_ok()
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use jiff::{SignedDuration, Timestamp};

    use super::*;
    use crate::tls::bundle::Issuer;

    /// A CA, and a certificate that it has signed.
    fn issue() -> (String, String) {
        let issuer = Issuer { host: "webhook".into(), lifetime: SignedDuration::from_hours(1) };
        let bundle = issuer.advance(None, false, Timestamp::now()).unwrap();
        (bundle.trusted.replace(&bundle.serving.cert, ""), bundle.serving.cert)
    }

    #[test]
    fn a_replica_adds_its_ca_and_removes_the_others_only_when_it_may() {
        let ((old, _), (new, leaf)) = (issue(), issue());
        let (trust, both) = (Trust::supplied(&leaf, &new, "webhook"), format!("{old}{new}"));
        assert_eq!(trust.amend("no PEM", false), Some(new.clone()));
        assert_eq!(trust.amend(old.trim(), true), Some(both.clone()));
        assert_eq!([trust.amend(&both, false), Trust::own(&old).amend(&both, false)], [None, None]);
        assert_eq!([trust.amend(&both, true), trust.amend(&new, true)], [Some(new), None]);
    }

    #[test]
    fn without_its_ca_a_certificate_is_trusted_itself_unless_an_injector_has_seen_to_it() {
        let ((wrong, _), (ca, leaf)) = (issue(), issue());
        for given in ["", &wrong] {
            let trust = Trust::supplied(&leaf, given, "webhook");
            assert_eq!(trust.amend(&wrong, false), Some(format!("{wrong}{leaf}")));
            assert_eq!(trust.amend(&format!("{wrong}{ca}"), true), None);
        }
    }

    #[test]
    fn a_bundle_that_helm_or_cert_manager_keeps_is_left_alone() {
        let trust = Trust::own(&issue().0);
        let mut configuration = json!({"webhooks": [{"name": "a"}, {"name": "supplied-ca.b"}]});
        let repairs = trust.repairs(&configuration, false);
        assert_eq!(Vec::from_iter(repairs.iter().map(|entry| &entry["name"])), ["a"]);

        configuration["metadata"] = json!({"annotations": {CERT_MANAGER: "ns/name"}});
        assert!(trust.repairs(&configuration, false).is_empty());
    }
}
