//! Reading lists, in which one unreadable object does not fail the others.

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use spread_core::objects::Version;

use super::{Error, Result};

/// Objects per page of a list. A page is the most that is ever held as JSON.
pub(super) const PAGE: u32 = 250;

pub struct Page<T> {
    pub items: Vec<T>,
    pub version: Version,
    /// The token of the next page.
    pub next: Option<String>,
}

#[derive(Deserialize)]
struct List<'a> {
    metadata: Metadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

/// The part of an object that can always be read.
#[derive(Deserialize)]
struct Header {
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: String,
    name: String,
    resource_version: Version,
    #[serde(rename = "continue")]
    next: Option<String>,
}

impl<T: DeserializeOwned> Page<T> {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let List { metadata, items } = serde_json::from_str(text).map_err(Error::unreadable)?;
        Ok(Self {
            items: items.into_iter().flatten().filter_map(read_or_log).collect(),
            version: metadata.resource_version,
            next: metadata.next.filter(|token| !token.is_empty()),
        })
    }
}

/// Reads one object of a list or a watch. An object that does not fit the type is logged by name.
pub(super) fn read_or_log<T: DeserializeOwned>(object: &RawValue) -> Option<T> {
    let log = |error: &serde_json::Error| {
        let Metadata { namespace, name, .. } = metadata(object).unwrap_or_default();
        // The error's text is left out, because it can quote the object.
        tracing::warn!(
            namespace,
            name,
            column = error.column(),
            "passing over an unreadable object"
        );
    };
    serde_json::from_str(object.get()).inspect_err(log).ok()
}

pub(super) fn version_of(object: &RawValue) -> Result<Version> {
    Ok(metadata(object)?.resource_version)
}

fn metadata(object: &RawValue) -> Result<Metadata> {
    Ok(serde_json::from_str::<Header>(object.get()).map_err(Error::unreadable)?.metadata)
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn an_unreadable_object_costs_only_itself() {
        let deep = format!("{}{}", "[".repeat(200), "]".repeat(200));
        let text = format!(
            r#"{{"metadata": {{"resourceVersion": "7", "continue": ""}}, "items": [1, {{"spec": {deep}}}, 3]}}"#
        );
        let page = Page::<Value>::parse(&text).unwrap();
        assert_eq!(
            (page.items, page.version, page.next),
            (vec![1.into(), 3.into()], Version(7), None)
        );
    }
}
