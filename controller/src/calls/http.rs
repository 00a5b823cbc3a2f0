//! One request of a hook, on a connection of its own.
//!
//! This uses plain hyper, since a full client could follow a redirect or a proxy away from the pod.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use http::{HeaderValue, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper_util::rt::TokioIo;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};
use spread_core::hook::Request;
use spread_shared::process;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;

const TIMEOUT: Duration = Duration::from_secs(10);
pub(super) const MAX_REPLY_MIB: usize = 1;

/// Where a call goes, and with which credentials.
pub struct Peer {
    pub address: SocketAddr,
    pub tls: Option<Tls>,
    pub authorization: Option<HeaderValue>,
}

#[derive(Clone)]
pub struct Tls {
    connector: TlsConnector,
    name: Option<String>,
}

impl Tls {
    /// Trusts these PEM certificates and no others. `identity` is a PEM chain and its key.
    pub(crate) fn new(
        trusted: &str,
        name: Option<String>,
        identity: Option<[&[u8]; 2]>,
    ) -> Result<Self, &'static str> {
        let mut roots = RootCertStore::empty();
        let certificates = CertificateDer::pem_slice_iter(trusted.as_bytes()).flatten();
        roots.add_parsable_certificates(certificates);
        if roots.is_empty() {
            return Err("has no certificate in ca.crt");
        }
        let config = ClientConfig::builder_with_provider(process::crypto().into());
        let config = config
            .with_safe_default_protocol_versions()
            .map_err(|_| "has no usable TLS version")?;
        let config = config.with_root_certificates(roots);
        let config = match identity {
            None => config.with_no_client_auth(),
            Some([chain, key]) => {
                let chain = CertificateDer::pem_slice_iter(chain).flatten().collect();
                let config = PrivateKeyDer::from_pem_slice(key)
                    .ok()
                    .and_then(|key| config.with_client_auth_cert(chain, key).ok());
                config.ok_or("needs a certificate in tls.crt, and its key in tls.key")?
            }
        };
        Ok(Self { connector: Arc::new(config).into(), name })
    }
}

impl Peer {
    /// Returns the status and the body of the reply. An error quotes neither the request nor the reply.
    pub(super) async fn send(&self, request: &Request) -> Result<(u16, String), String> {
        let exchange = async {
            let stream = TcpStream::connect(self.address).await;
            let stream = stream.map_err(|error| format!("cannot connect: {}", error.kind()))?;
            let Some(Tls { connector, name }) = &self.tls else {
                return self.exchange(stream, request).await;
            };
            let name = name.clone().and_then(|name| ServerName::try_from(name).ok());
            let name = name.unwrap_or(self.address.ip().into());
            let stream = connector.connect(name, stream).await;
            let stream = stream.map_err(|error| format!("TLS failed: {error}"))?;
            self.exchange(stream, request).await
        };
        let silence = |_| format!("no answer within {} s", TIMEOUT.as_secs());
        timeout(TIMEOUT, exchange).await.map_err(silence)?
    }

    async fn exchange(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        request: &Request,
    ) -> Result<(u16, String), String> {
        let host = match self.tls.as_ref().and_then(|tls| tls.name.as_ref()) {
            Some(name) => format!("{name}:{}", self.address.port()),
            None => self.address.to_string(),
        };
        let mut head = http::Request::builder().method(&request.method).uri(request.path.clone());
        head = head.header(header::HOST, host).header(header::USER_AGENT, "workload-spread");
        let (content_type, body) = request.body.clone().unzip();
        for (name, value) in [
            (header::CONTENT_TYPE, content_type),
            (header::AUTHORIZATION, self.authorization.clone()),
        ] {
            if let Some(value) = value {
                head = head.header(name, value);
            }
        }
        let mut message = head.body(body.unwrap_or_default()).map_err(|error| error.to_string())?;
        message.headers_mut().extend(request.headers.clone());

        let failed = |error: hyper::Error| format!("the exchange failed: {error}");
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(failed)?;
        let answer = async move {
            let (head, body) = sender.send_request(message).await.map_err(failed)?.into_parts();
            let reply = Limited::new(body, MAX_REPLY_MIB << 20).collect().await;
            let reply = reply.map_err(|error| {
                if error.is::<LengthLimitError>() {
                    format!("the reply is larger than {MAX_REPLY_MIB} MiB")
                } else {
                    "the reply broke off".into()
                }
            })?;
            Ok((head.status.as_u16(), String::from_utf8_lossy(&reply.to_bytes()).into_owned()))
        };
        // The connection ends once `answer` has dropped its half.
        tokio::join!(answer, connection).0
    }
}
