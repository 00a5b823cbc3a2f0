//! The serving certificate, which can be replaced while connections are being accepted.

mod bundle;
pub(crate) mod files;
pub(crate) mod managed;
mod trust;

use std::{path::Path, sync::Arc};

use anyhow::Context;
use jiff::Timestamp;
use parking_lot::RwLock;
use prometheus_client::metrics::gauge::Gauge;
use rustls::{
    NamedGroup, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier},
    sign::CertifiedKey,
};
use spread_shared::process::crypto;
use tokio_rustls::TlsAcceptor;

/// A certificate chain and its key, in PEM.
#[derive(Clone, Default, PartialEq)]
pub struct Pair {
    pub cert: String,
    pub key: String,
}

impl Pair {
    pub(crate) fn self_signed() -> anyhow::Result<Self> {
        let made = rcgen::generate_simple_self_signed(["localhost".into(), "127.0.0.1".into()])?;
        Ok(Self { cert: made.cert.pem(), key: made.signing_key.serialize_pem() })
    }

    /// The pair as rustls needs it, and when it expires.
    fn load(&self) -> anyhow::Result<(CertifiedKey, Timestamp)> {
        let chain: Vec<_> =
            CertificateDer::pem_slice_iter(self.cert.as_bytes()).collect::<Result<_, _>>()?;
        let leaf = chain.first().context("there is no PEM certificate")?;
        let (_, leaf) =
            x509_parser::parse_x509_certificate(leaf).context("the certificate is malformed")?;
        let expires =
            Timestamp::from_second(leaf.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX);
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes())
            .context("there is no PEM private key")?;
        let key = CertifiedKey::from_der(chain, key, &crypto())
            .context("the key does not go with the certificate")?;
        Ok((key, expires))
    }
}

/// The pair that new connections get.
#[derive(Debug, Default)]
pub struct Identity {
    current: RwLock<Option<Arc<CertifiedKey>>>,
    /// In seconds since the epoch.
    pub(crate) expiry: Gauge,
}

impl Identity {
    /// A pair that cannot be used leaves the last good one in place.
    pub fn set(&self, pair: &Pair) -> anyhow::Result<()> {
        let (key, expires) = pair.load()?;
        *self.current.write() = Some(Arc::new(key));
        self.expiry.set(expires.as_second());
        Ok(())
    }

    /// With a `client_ca`, only callers with a certificate that it signed are served.
    pub fn acceptor(self: Arc<Self>, client_ca: Option<&Path>) -> anyhow::Result<TlsAcceptor> {
        let mut verifier = WebPkiClientVerifier::no_client_auth();
        if let Some(file) = client_ca {
            let why =
                || format!("--tls-client-ca {} holds no usable PEM certificate", file.display());
            let certificates = CertificateDer::pem_file_iter(file).with_context(why)?;
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates.flatten());
            let built = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto().into());
            verifier = built.build().with_context(why)?;
        }
        // rustls would ask the API server for a second hello with P-384, which is slow on both sides.
        let mut provider = crypto();
        provider.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
        let mut config = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(self);
        // The API server speaks HTTP/1.1 to a Service. Offering nothing else makes it do so on loopback too.
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        // The API server never resumes a session, and a burst is mostly handshakes.
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.current.read().clone()
    }
}
