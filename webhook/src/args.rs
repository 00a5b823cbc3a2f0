use std::{net::SocketAddr, path::PathBuf};

use clap::builder::ArgPredicate::IsPresent;
use spread_shared::process::{CommonArgs, parse_address};

use crate::scope::Mode;

/// Admission webhook that places pods in the subsets of a WorkloadSpread.
///
/// It finds its cluster through KUBECONFIG or the pod's service account.
#[derive(Clone, Debug, clap::Parser)]
#[command(name = "spread-webhook", version)]
pub struct Args {
    /// Serve admission reviews over HTTPS on this address
    ///
    /// With --manifests the default is 127.0.0.1:9443.
    #[arg(long, value_name = "ADDR", default_value = "[::]:9443", value_parser = parse_address)]
    #[arg(default_value_if("manifests", IsPresent, "127.0.0.1:9443"))]
    pub listen: SocketAddr,

    /// The serving certificate, with its chain, in PEM. It is reloaded when it changes
    ///
    /// Without it the webhook makes and rotates its own, and keeps its caBundle up to date.
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,

    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,

    /// Keep the caBundle, so that the API server trusts --tls-cert before it is served
    ///
    /// CA is PEM in base64. If it is "" or has not signed the certificate, the certificate itself is
    /// trusted. For a certificate of its own the webhook always keeps the caBundle.
    #[arg(long, value_name = "CA", requires = "tls_cert")]
    pub keep_ca_bundle: Option<String>,

    /// Serve only callers with a client certificate that this CA, in PEM, has signed
    #[arg(long, value_name = "FILE")]
    pub tls_client_ca: Option<PathBuf>,

    /// The webhook's Service, in POD_NAMESPACE. It is needed to keep the caBundle, and for --scope
    ///
    /// The Secret and the ValidatingWebhookConfiguration have this name too, and the
    /// MutatingWebhookConfiguration has it after "00-".
    #[arg(long, value_name = "NAME", default_value = "workload-spread-webhook")]
    pub service: String,

    /// How long a certificate that the webhook makes lasts. It is replaced after two thirds of that time
    #[arg(long, value_name = "SECONDS", default_value_t = 365 * 86_400, value_parser = clap::value_parser!(u32).range(30..))]
    pub tls_lifetime: u32,

    /// Whose pods the API server sends to the webhook
    ///
    /// With "auto" the webhook keeps a match condition in its two configurations, if it may watch and patch them.
    #[arg(long, value_name = "MODE", default_value = "all")]
    pub scope: Mode,

    /// The controller's RoleBinding for an outage, in POD_NAMESPACE, to delete once this replica serves
    #[arg(long, value_name = "NAME")]
    pub outage_binding: Option<String>,

    /// The Lease, in POD_NAMESPACE, of the controller that serves Rebalancers, or "" if none does
    ///
    /// An eviction is deferred for a Rebalancer's evacuate only while that Lease is being renewed.
    #[arg(long, value_name = "NAME", default_value = "workload-spread-controller")]
    pub controller_lease: String,

    /// Further kinds to serve. Kinds that are not listed here need only the controller's flag
    #[arg(long, value_name = "KINDS", value_delimiter = ',')]
    pub enable: Vec<Feature>,

    /// After SIGTERM, go on serving this long, while the Service stops sending requests
    ///
    /// With --manifests the default is 0.
    #[arg(long, value_name = "SECONDS", default_value_t = 5)]
    #[arg(default_value_if("manifests", IsPresent, "0"))]
    pub shutdown_delay: u16,

    /// Run without a cluster, on the YAML files in this folder
    ///
    /// The status is kept in memory, and the certificate is self-signed unless one is given.
    #[arg(long, value_name = "DIR")]
    pub manifests: Option<PathBuf>,

    #[command(flatten)]
    pub common: CommonArgs,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Feature {
    /// Makes the spread that a SpreadPolicy gives a workload, if a pod arrives before the controller has made it
    SpreadPolicy,
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn the_defaults_are_the_charts_except_without_a_cluster() {
        let defaults = |flags: &[&str]| {
            let args = Args::parse_from(["spread-webhook"].iter().chain(flags));
            format!("{} {} {}", args.listen, args.shutdown_delay, args.tls_lifetime)
        };
        assert_eq!(defaults(&[]), "[::]:9443 5 31536000");
        assert_eq!(defaults(&["--manifests=."]), "127.0.0.1:9443 0 31536000");
    }
}
