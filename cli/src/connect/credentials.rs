//! Fetching credentials from a token file or a credential plugin, and refreshing an expired OIDC
//! token.

use std::{
    fs,
    io::{self, IsTerminal},
    process::{Command, Stdio},
};

use anyhow::{Context, anyhow, bail, ensure};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use jiff::{SignedDuration, Timestamp};
use kube::config::{AuthInfo, ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Scope, kubeconfig};

/// kubectl and kube both refresh an OIDC token this long before it expires.
const OIDC_MARGIN: SignedDuration = SignedDuration::from_secs(10);

const TOKEN_FILE_LIFETIME: SignedDuration = SignedDuration::from_mins(1);

#[derive(Deserialize)]
struct ExecCredential {
    status: Credential,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Credential {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Timestamp>,
}

/// Puts current credentials into `user`. Returns the time at which they must be fetched again, if
/// they expire.
pub fn resolve(scope: &Scope, user: &mut AuthInfo) -> anyhow::Result<Option<Timestamp>> {
    let needs_user = user.impersonate_groups.is_some() || user.impersonate_uid.is_some();
    ensure!(!needs_user || user.impersonate.is_some(), "--as-group and --as-uid need --as");
    // kube 5.3 does not trim a token file, so it would fail on the file's final newline.
    if let Some(file) = user.token_file.take() {
        let token = fs::read_to_string(&file).with_context(|| format!("cannot read {file}"))?;
        (user.token, user.exec) = (Some(token.trim().into()), None);
        return Ok(Some(Timestamp::now() + TOKEN_FILE_LIFETIME));
    }
    // kube 5.3 runs a credential plugin three times to build one client, and each run may ask for a
    // password or a touch of a key. It also never shows the `installHint`.
    if let Some(exec) = user.exec.take()
        && user.token.is_none()
    {
        let credential = run_plugin(&exec)?;
        user.token = credential.token.map(Into::into);
        if let Some((cert, key)) =
            credential.client_certificate_data.zip(credential.client_key_data)
        {
            user.client_certificate_data = Some(BASE64_STANDARD.encode(cert));
            user.client_key_data = Some(BASE64_STANDARD.encode(key).into());
        }
        return Ok(credential.expiration_timestamp.filter(|time| *time > Timestamp::now()));
    }
    let is_oidc = user.auth_provider.as_ref().is_some_and(|provider| provider.name == "oidc");
    if is_oidc && oidc_due(user).is_none() {
        refresh_with_kubectl(scope)?;
        *user = kubeconfig::load(scope)?.auth_info;
    }
    Ok(oidc_due(user))
}

fn run_plugin(exec: &ExecConfig) -> anyhow::Result<Credential> {
    let program = exec.command.as_deref().context("the kubeconfig's exec has no command")?;
    let interactive =
        exec.interactive_mode != Some(ExecInteractiveMode::Never) && io::stdin().is_terminal();
    let mut spec = json!({"interactive": interactive});
    if let Some(cluster) = &exec.cluster {
        spec["cluster"] = json!(cluster);
    }
    let info = json!({"apiVersion": exec.api_version, "kind": "ExecCredential", "spec": spec});
    let variables =
        exec.env.iter().flatten().filter_map(|one| one.get("name").zip(one.get("value")));
    let output = Command::new(program)
        .args(exec.args.iter().flatten())
        .envs(variables)
        .env("KUBERNETES_EXEC_INFO", info.to_string())
        .stdin(if interactive { Stdio::inherit() } else { Stdio::null() })
        .stderr(Stdio::inherit())
        .output()
        .map_err(|cause| {
            let hint =
                exec.install_hint.as_ref().map(|hint| format!("\n{hint}")).unwrap_or_default();
            anyhow!("cannot run the credential plugin {program}: {cause}{hint}")
        })?;
    ensure!(
        output.status.success(),
        "the credential plugin {program} failed with {}",
        output.status
    );
    // The parser's own message could quote a secret.
    let printed: ExecCredential = serde_json::from_slice(&output.stdout)
        .map_err(|_| anyhow!("the credential plugin {program} printed no ExecCredential"))?;
    Ok(printed.status)
}

/// When the user's OIDC token must be refreshed. `None` if there is no such token, or if it is
/// already due.
fn oidc_due(user: &AuthInfo) -> Option<Timestamp> {
    let token = user.auth_provider.as_ref()?.config.get("id-token")?;
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let expiry = serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64()?;
    let due = Timestamp::from_second(expiry as i64).ok()?.checked_sub(OIDC_MARGIN).ok()?;
    (due > Timestamp::now()).then_some(due)
}

/// Lets kubectl refresh an expired OIDC token.
///
/// A refresh token may be valid for only one use. kubectl stores the new refresh token in the
/// kubeconfig. kube 5.3 does not, so a refresh by kube would log the user out of kubectl. We leave
/// the refresh to kube only if kubectl cannot be run.
fn refresh_with_kubectl(scope: &Scope) -> anyhow::Result<()> {
    let mut kubectl = Command::new("kubectl");
    match kubectl.args(["get", "--raw=/version"]).args(scope.for_kubectl()).output() {
        Ok(output) if !output.status.success() => {
            let said = String::from_utf8_lossy(&output.stderr);
            bail!("the OIDC token has expired, and kubectl cannot refresh it: {}", said.trim())
        }
        _ => Ok(()),
    }
}
