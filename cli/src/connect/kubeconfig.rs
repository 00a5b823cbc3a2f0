//! From the kubeconfig files and the flags to one cluster and one user.
//!
//! The loader of kube 5.3 fails in cases that kubectl accepts. `Kubeconfig::from_env` fails on a
//! missing file in `KUBECONFIG`. `Config::from_custom_kubeconfig` fails without a current context,
//! even if `--server` is given. It also always chooses the proxy itself, and fails if `NO_PROXY`
//! has an empty entry.

use std::{env, path::PathBuf};

use anyhow::{Context, bail};
use kube::config::{AuthInfo, Cluster, ExecAuthCluster, Kubeconfig};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::{Scope, proxy};

pub fn load(scope: &Scope) -> anyhow::Result<kube::Config> {
    let Selection { mut cluster, mut user, namespace } = choose(scope, read(scope)?)?;
    scope.override_cluster(&mut cluster);
    let Some(server) = cluster.server.as_deref().filter(|server| !server.is_empty()) else {
        let mut config = kube::Config::incluster()
            .ok()
            .context("no cluster is configured; set KUBECONFIG or --kubeconfig")?;
        scope.override_user(&mut config.auth_info);
        return Ok(config);
    };
    scope.override_user(&mut user);
    let url = if server.contains("://") { server.into() } else { format!("https://{server}") };
    let url = url.parse().with_context(|| format!("the server {server:?} is no URL"))?;
    // This conversion of kube's loads the CA, whether the kubeconfig has it inline or names a file.
    let read = ExecAuthCluster::try_from(&cluster).context("cannot read the cluster's CA")?;
    let roots = read.certificate_authority_data.as_deref().map(|pem| {
        CertificateDer::pem_slice_iter(pem)
            .map(|der| der.map(|der| der.to_vec()))
            .collect::<Result<_, _>>()
    });

    let mut config = kube::Config::new(url);
    config.root_cert = roots.transpose().context("the cluster's CA is no PEM certificate")?;
    config.proxy_url =
        proxy::choose(&config.cluster_url, cluster.proxy_url, |name| env::var(name).ok())?;
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify == Some(true);
    config.tls_server_name = cluster.tls_server_name.filter(|name| !name.is_empty());
    if let Some(namespace) = namespace.filter(|name| !name.is_empty()) {
        config.default_namespace = namespace;
    }
    if let Some(exec) = user.exec.as_mut().filter(|exec| exec.provide_cluster_info) {
        exec.cluster = Some(read);
    }
    config.auth_info = user;
    Ok(config)
}

/// Reads and merges the kubeconfig files. The first file to set a value wins.
fn read(scope: &Scope) -> anyhow::Result<Kubeconfig> {
    let listed = env::var_os("KUBECONFIG").filter(|list| !list.is_empty());
    let files: Vec<PathBuf> = match (&scope.kubeconfig, listed) {
        (Some(file), _) if !file.as_os_str().is_empty() => vec![file.clone()],
        (_, Some(list)) => env::split_paths(&list).filter(|file| file.exists()).collect(),
        (_, None) => Vec::from_iter(
            env::home_dir().map(|home| home.join(".kube/config")).filter(|file| file.exists()),
        ),
    };
    files.iter().try_fold(Kubeconfig::default(), |mut merged, file| {
        merged.current_context.take_if(|name| name.is_empty());
        let next = Kubeconfig::read_from(file).and_then(|next| merged.merge(next));
        next.with_context(|| format!("cannot use the kubeconfig {}", file.display()))
    })
}

/// The entries of a kubeconfig that the flags and the current context select.
struct Selection {
    cluster: Cluster,
    user: AuthInfo,
    namespace: Option<String>,
}

/// Selects the cluster and the user. A missing entry is an error only if a flag names it.
fn choose(scope: &Scope, file: Kubeconfig) -> anyhow::Result<Selection> {
    fn find<T: Default>(
        what: &str,
        flag: &Option<String>,
        usual: Option<String>,
        mut all: impl Iterator<Item = (String, Option<T>)>,
    ) -> anyhow::Result<T> {
        let flag = flag.as_ref().filter(|name| !name.is_empty());
        match (all.find(|(name, _)| Some(name) == flag.or(usual.as_ref())), flag) {
            (None, Some(name)) => bail!("the kubeconfig has no {what} {name:?}"),
            (found, _) => Ok(found.and_then(|(_, found)| found).unwrap_or_default()),
        }
    }
    let contexts = file.contexts.into_iter().map(|named| (named.name, named.context));
    let clusters = file.clusters.into_iter().map(|named| (named.name, named.cluster));
    let users = file.auth_infos.into_iter().map(|named| (named.name, named.auth_info));
    let context = find("context", &scope.context, file.current_context, contexts)?;
    let cluster = find("cluster", &scope.cluster, Some(context.cluster), clusters)?;
    let user = find("user", &scope.user, context.user, users)?;
    Ok(Selection { cluster, user, namespace: context.namespace })
}
