//! kubectl's flags for choosing a cluster and a user.
//!
//! The `KubeConfigOptions` of kube 5.3 covers only `--context`, `--cluster` and `--user`, so we
//! apply the overrides ourselves.

use std::{path::PathBuf, time::Duration};

use clap::ValueHint::AnyPath;
use kube::config::{AuthInfo, Cluster};

#[derive(Clone, clap::Args)]
pub struct Scope {
    /// The namespace; by default that of the context
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,

    /// The kubeconfig file to use
    #[arg(long, global = true, value_name = "FILE")]
    pub(super) kubeconfig: Option<PathBuf>,

    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME")]
    pub(super) context: Option<String>,

    /// The kubeconfig cluster to use
    #[arg(long, global = true, value_name = "NAME")]
    pub(super) cluster: Option<String>,

    /// The kubeconfig user to use
    #[arg(long, global = true, value_name = "NAME")]
    pub(super) user: Option<String>,

    /// The user or service account to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    as_user: Option<String>,

    /// A group to impersonate. May be repeated
    #[arg(long, global = true, value_name = "GROUP")]
    as_group: Vec<String>,

    /// The UID to impersonate
    #[arg(long, global = true, value_name = "UID")]
    as_uid: Option<String>,

    /// The address of the API server
    #[arg(short, long, global = true, value_name = "URL")]
    server: Option<String>,

    /// A bearer token for the API server
    #[arg(long, global = true)]
    token: Option<String>,

    /// The CA that signed the API server's certificate
    #[arg(long, global = true, value_name = "FILE", value_hint = AnyPath)]
    certificate_authority: Option<String>,

    /// A client certificate
    #[arg(long, global = true, value_name = "FILE", value_hint = AnyPath)]
    client_certificate: Option<String>,

    /// The client certificate's key
    #[arg(long, global = true, value_name = "FILE", value_hint = AnyPath)]
    client_key: Option<String>,

    /// The name to expect in the API server's certificate
    #[arg(long, global = true, value_name = "NAME")]
    tls_server_name: Option<String>,

    /// Do not check the API server's certificate
    #[arg(long, global = true, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    insecure_skip_tls_verify: Option<bool>,

    /// How long to wait for each answer, such as 5s
    #[arg(long, global = true, value_name = "TIME", value_parser = duration)]
    pub(super) request_timeout: Option<Duration>,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let with_unit = || text.parse::<jiff::SignedDuration>().ok()?.try_into().ok();
    text.parse().ok().map(Duration::from_secs).or_else(with_unit).ok_or("write it as 5s or 2m")
}

fn replace<T: Clone>(field: &mut Option<T>, flag: &Option<T>) {
    if flag.is_some() {
        field.clone_from(flag);
    }
}

impl Scope {
    pub(super) fn override_cluster(&self, cluster: &mut Cluster) {
        replace(&mut cluster.server, &self.server);
        replace(&mut cluster.tls_server_name, &self.tls_server_name);
        if self.certificate_authority.is_some() || self.insecure_skip_tls_verify == Some(true) {
            cluster.certificate_authority.clone_from(&self.certificate_authority);
            cluster.certificate_authority_data = None;
            cluster.insecure_skip_tls_verify = self.insecure_skip_tls_verify;
        }
    }

    pub(super) fn override_user(&self, user: &mut AuthInfo) {
        replace(&mut user.impersonate, &self.as_user);
        replace(&mut user.impersonate_uid, &self.as_uid);
        if !self.as_group.is_empty() {
            user.impersonate_groups = Some(self.as_group.clone());
        }
        if let Some(token) = &self.token {
            user.token = Some(token.as_str().into());
            (user.token_file, user.auth_provider) = (None, None);
        }
        if self.client_certificate.is_some() {
            user.client_certificate.clone_from(&self.client_certificate);
            user.client_certificate_data = None;
        }
        if self.client_key.is_some() {
            user.client_key.clone_from(&self.client_key);
            user.client_key_data = None;
        }
    }

    /// The flags that make kubectl choose the same user and cluster as this scope.
    pub(super) fn for_kubectl(&self) -> impl Iterator<Item = String> {
        let flags = [
            ("kubeconfig", self.kubeconfig.as_ref().map(|path| path.display().to_string())),
            ("context", self.context.clone()),
            ("cluster", self.cluster.clone()),
            ("user", self.user.clone()),
            ("server", self.server.clone()),
        ];
        flags.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?)))
    }
}
