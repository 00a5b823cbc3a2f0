//! Lists, of which no one object can fail the whole.

use std::collections::BTreeMap;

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
struct List<T> {
    metadata: Metadata,
    items: Option<Vec<T>>,
}

/// What can be told of any object.
#[derive(Deserialize)]
pub(super) struct Unreadable {
    #[serde(default)]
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
        let List { metadata, items } = serde_json::from_str(text).or_else(|_| readable(text))?;
        Ok(Self {
            items: items.unwrap_or_default(),
            version: metadata.resource_version,
            next: metadata.next.filter(|token| !token.is_empty()),
        })
    }
}

fn readable<T: DeserializeOwned>(text: &str) -> Result<List<T>> {
    let List::<&RawValue> { metadata, items } =
        serde_json::from_str(text).map_err(Error::unreadable)?;
    let read = |item: &RawValue| {
        let report = |error: &_| {
            serde_json::from_str::<Unreadable>(item.get()).iter().for_each(|one| one.report(error))
        };
        object(item.get()).inspect_err(report).ok()
    };
    Ok(List { metadata, items: Some(items.into_iter().flatten().filter_map(read).collect()) })
}

/// The API server accepts `managedFields` that are nested deeper than we parse, so a second try is
/// without them.
pub(super) fn object<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text).or_else(|error| {
        let mut object: BTreeMap<String, &RawValue> = serde_json::from_str(text)?;
        let metadata = object.get("metadata").ok_or(error)?;
        let mut metadata: BTreeMap<String, &RawValue> = serde_json::from_str(metadata.get())?;
        metadata.remove("managedFields");
        let metadata = serde_json::value::to_raw_value(&metadata)?;
        object.insert("metadata".into(), &metadata);
        serde_json::from_str(&serde_json::to_string(&object)?)
    })
}

impl Unreadable {
    pub fn version(&self) -> Version {
        self.metadata.resource_version
    }

    pub fn report(&self, error: &serde_json::Error) {
        let Metadata { namespace, name, .. } = &self.metadata;
        // Not the error's text, which can quote the object.
        let column = error.column();
        tracing::warn!(namespace, name, column, "passing over an unreadable object");
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn no_depth_of_managed_fields_makes_an_object_unreadable() {
        let deep = format!("{}{}", "[".repeat(200), "]".repeat(200));
        let text = format!(r#"{{"metadata": {{"name": "web", "managedFields": {deep}}}}}"#);
        assert_eq!(
            object::<Value>(&text).unwrap(),
            serde_json::json!({"metadata": {"name": "web"}})
        );
    }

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
