//! Reading Kubernetes manifests from files, as people keep them.

mod bundle;

use std::{
    fmt, fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;
use serde_json::Value;

pub use bundle::Bundle;

/// One object, and where it came from.
#[derive(Clone, Debug)]
pub struct Manifest {
    pub source: Source,
    pub object: Value,
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct Source {
    pub file: PathBuf,
    /// Counted from 1, without empty documents.
    pub document: usize,
    /// Its place in a List, counted from 1.
    #[serde(skip)]
    pub item: Option<usize>,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, document {}", self.file.display(), self.document)?;
        self.item.map_or(Ok(()), |item| write!(f, ", item {item}"))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("{} is not text; save it as UTF-8", .0.display())]
    Encoding(PathBuf),
    #[error("{} is not valid YAML or JSON: {cause}", path.display())]
    Syntax { path: PathBuf, cause: Box<serde_saphyr::Error> },
    #[error("{0} is not a Kubernetes object: it needs an apiVersion and a kind")]
    NotAnObject(Source),
    #[error("{0}: {1}")]
    Field(Source, String),
}

impl Manifest {
    pub fn typed<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_path_to_error::deserialize(&self.object).map_err(|error| self.error(error))
    }

    pub fn error(&self, why: impl fmt::Display) -> Error {
        Error::Field(self.source.clone(), why.to_string())
    }

    /// The text at a JSON pointer, or nothing.
    pub fn text(&self, pointer: &str) -> &str {
        self.object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }
}

/// Reads a file, `-` for standard input, or a folder's `.yaml`, `.yml` and `.json` files by name.
/// Kustomize's and Helm's own files in a folder are no manifests, and are passed over.
pub fn read(path: &Path, recursive: bool) -> Result<Vec<Manifest>, Error> {
    let unreadable = |cause| Error::Read { path: path.into(), cause };
    if path == Path::new("-") {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes).map_err(unreadable)?;
        return parse(Path::new("standard input"), bytes);
    }
    if !path.is_dir() {
        return parse(path, fs::read(path).map_err(unreadable)?);
    }
    let mut entries =
        fs::read_dir(path).and_then(Iterator::collect::<io::Result<Vec<_>>>).map_err(unreadable)?;
    entries.sort_by_key(fs::DirEntry::path);
    let mut manifests = Vec::new();
    // Hidden ones are an editor's, git's, or the second copy in a mounted ConfigMap.
    entries.retain(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
    for entry in entries {
        let path = entry.path();
        let extension = path.extension().unwrap_or_default();
        let stem = path.file_stem().unwrap_or_default();
        let is_tools = ["kustomization", "Chart", "values"].iter().any(|name| stem == *name);
        let is_manifest = path.is_file()
            && !is_tools
            && ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known));
        // A link to a folder is not followed, since it may lead in a circle.
        if is_manifest || (recursive && entry.file_type().is_ok_and(|type_| type_.is_dir())) {
            manifests.extend(read(&path, recursive)?);
        }
    }
    Ok(manifests)
}

fn parse(path: &Path, bytes: Vec<u8>) -> Result<Vec<Manifest>, Error> {
    // With a byte order mark, also the UTF-16 that PowerShell's `>` writes and kubectl accepts.
    let (text, _, false) = encoding_rs::UTF_8.decode(&bytes) else {
        return Err(Error::Encoding(path.into()));
    };
    let as_kubectl = serde_saphyr::options! { legacy_octal_numbers: true, duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
    // JSON objects may follow one another, as `jq` prints them, which YAML does not allow.
    let documents: Vec<Value> =
        match serde_json::Deserializer::from_str(&text).into_iter().collect() {
            Ok(documents) => documents,
            Err(_) => serde_saphyr::from_str_multiple_with_options(&text, as_kubectl)
                .map_err(|cause| Error::Syntax { path: path.into(), cause: Box::new(cause) })?,
        };

    let mut manifests = Vec::new();
    for (mut document, number) in documents.into_iter().zip(1..) {
        let is_list = document["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
        let objects = match document.get_mut("items") {
            Some(Value::Array(items)) if is_list => {
                std::mem::take(items).into_iter().zip((1..).map(Some)).collect()
            }
            _ => vec![(document, None)],
        };
        for (object, item) in objects {
            let source = Source { file: path.into(), document: number, item };
            if !(object["apiVersion"].is_string() && object["kind"].is_string()) {
                return Err(Error::NotAnObject(source));
            }
            manifests.push(Manifest { source, object });
        }
    }
    Ok(manifests)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kinds(content: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("all.yaml"), content).unwrap();
        fs::write(folder.path().join("README.md"), "not: [yaml").unwrap();
        let manifests = read(folder.path(), false).map_err(|error| error.to_string())?;
        Ok(manifests
            .iter()
            .map(|manifest| manifest.object["kind"].as_str().unwrap().into())
            .collect())
    }

    const FILE: &str = "\u{feff}# comment\r\n---\r\napiVersion: &v v1\r\nkind: List\r\nitems:\r\n\
        - {apiVersion: *v, kind: A}\r\n---\r\n---\r\n{\"apiVersion\": \"v1\", \"kind\": \"B\"}\r\n";

    #[test]
    fn documents_lists_json_and_windows_files_are_read() {
        assert_eq!(kinds(FILE).unwrap(), ["A", "B"]);
        let utf16: Vec<_> = FILE.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(kinds(utf16).unwrap(), ["A", "B"]);
        assert_eq!(
            kinds(r#"{"apiVersion": "v1", "kind": "A"} {"apiVersion": "v1", "kind": "B"}"#)
                .unwrap(),
            ["A", "B"]
        );
    }

    #[test]
    fn octal_numbers_and_repeated_keys_are_read_as_kubectl_does() {
        let read =
            parse(Path::new(""), b"{apiVersion: v1, kind: A, mode: 0600, mode: 0644}".into())
                .unwrap();
        assert_eq!(read[0].object["mode"], 420);
    }

    #[test]
    fn an_error_names_the_file_and_the_place() {
        let error = kinds("apiVersion: v1\nkind: A\n---\nname: b\n").unwrap_err();
        assert!(error.contains("all.yaml, document 2 is not a Kubernetes object"), "{error}");
        let error = kinds("kind: A\n  bad: [\n").unwrap_err();
        assert!(
            error.contains("all.yaml is not valid YAML") && error.contains("line 2"),
            "{error}"
        );
        assert!(kinds(b"kind: \xe9").unwrap_err().contains("save it as UTF-8"));
    }
}
