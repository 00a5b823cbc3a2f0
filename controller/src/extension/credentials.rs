//! The certificates that a hook trusts, and the credentials that it presents.

use base64::{Engine, prelude::BASE64_STANDARD};
use http::HeaderValue;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;
use spread_core::{
    api::marks,
    hook::{Hook, HookTls, Step, uses_secret},
    objects::Id,
};
use spread_shared::cluster::{Client, Error, Query};

use super::hook::Failure;
use crate::{calls::http::Tls, context::Context, settings::Settings};

/// They are read afresh for each attempt.
#[derive(Default)]
pub struct Credentials {
    pub tls: Option<Tls>,
    pub authorization: Option<HeaderValue>,
    secret: Secret,
}

impl Credentials {
    pub async fn read(
        context: &Context,
        namespace: &str,
        hook: &Hook,
        steps: &[Step],
    ) -> Result<Self, Failure> {
        let mut found = Self::default();
        if let Some(tls) = &hook.tls {
            found.tls = Some(trust(context, namespace, tls).await?);
        }
        if let Some(name) = &hook.auth_secret {
            found.secret = labelled(context, &Id::new(namespace, name)).await?;
            found.authorization =
                authorization(&found.secret).map_err(|why| format!("Secret {name} {why}"))?;
            if found.authorization.is_none() && !uses_secret(steps) && !uses_secret(&hook.steps) {
                return Err(format!(
                    "Secret {name} needs the keys username and password, or token"
                )
                .into());
            }
        }
        Ok(found)
    }

    /// The value of `${secret.KEY}`. Returns `None` for any other name.
    pub fn variable(&self, name: &str) -> Option<Result<Value, String>> {
        let key = name.strip_prefix("secret.")?;
        let missing = || format!("Secret {} has no key {key:?} with text", self.secret.name_any());
        Some(text(&self.secret, key).map(Value::from).ok_or_else(missing))
    }
}

pub async fn named<K: Resource<DynamicType = ()> + DeserializeOwned>(
    cluster: &Client,
    id: &Id,
) -> Result<K, Failure> {
    let found = cluster.get(&Query::one::<K>(id)).await?;
    Ok(found.ok_or_else(|| format!("{} {} does not exist", K::kind(&()), id.name))?)
}

async fn trust(context: &Context, namespace: &str, tls: &HookTls) -> Result<Tls, Failure> {
    let trusted =
        named::<ConfigMap>(context.cluster(), &Id::new(namespace, &tls.ca_config_map)).await?;
    let trusted =
        trusted.data.as_ref().and_then(|data| data.get("ca.crt")).map_or("", String::as_str);
    let anonymous = Tls::new(trusted, tls.server_name.clone(), None);
    let anonymous = anonymous.map_err(|why| format!("ConfigMap {} {why}", tls.ca_config_map))?;
    let Some(name) = &tls.client_secret else { return Ok(anonymous) };
    let secret = labelled(context, &Id::new(namespace, name)).await?;
    let identity =
        ["tls.crt", "tls.key"].map(|key| text(&secret, key).unwrap_or_default().as_bytes());
    Ok(Tls::new(trusted, tls.server_name.clone(), Some(identity))
        .map_err(|why| format!("Secret {name} {why}"))?)
}

/// Reads a Secret, but only if its owner has labelled it for use by hooks.
async fn labelled(context: &Context, id: &Id) -> Result<Secret, Failure> {
    let Id { namespace, name } = id;
    let secret: Secret = match context.cluster().get(&Query::one::<Secret>(id)).await {
        Err(Error::Refused(_))
            if let Settings { secrets_role: Some(role), account: Some(account), .. } =
                &context.settings =>
        {
            let binding = account.rsplit(':').next().unwrap_or_default();
            Err(format!(
                "Secret {name} may not be read; to allow that in this namespace, run: kubectl create \
                 rolebinding {binding}-secrets --namespace {namespace} --clusterrole {role} \
                 --serviceaccount {account}"
            ))?
        }
        found => found?.ok_or_else(|| format!("Secret {name} does not exist"))?,
    };
    if secret.labels().get(marks::HOOK_AUTH).is_none_or(|value| value != "true") {
        return Err(
            format!("Secret {} lacks the label {}: \"true\"", id.name, marks::HOOK_AUTH).into()
        );
    }
    Ok(secret)
}

fn text<'a>(secret: &'a Secret, key: &str) -> Option<&'a str> {
    let text = str::from_utf8(&secret.data.as_ref()?.get(key)?.0).ok()?;
    // `echo` and most editors end a value with a newline.
    Some(text.trim_end_matches(['\r', '\n']))
}

fn authorization(secret: &Secret) -> Result<Option<HeaderValue>, &'static str> {
    let field = |key| text(secret, key);
    let header = match (field("username").zip(field("password")), field("token")) {
        (Some((username, password)), _) => {
            format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{password}")))
        }
        (None, Some(token)) => format!("Bearer {token}"),
        (None, None) => return Ok(None),
    };
    header.try_into().map(Some).map_err(|_| "has a token that is not one line of text")
}
