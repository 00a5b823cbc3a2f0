//! Reading Kubernetes manifests from files, as people keep them.

mod bundle;
mod syntax;

use std::{
    fmt,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;
use serde_json::Value;

pub use bundle::Bundle;

const MAX_MEBIBYTES: usize = 64;

/// One object, and where it came from.
#[derive(Clone, Debug)]
pub struct Manifest {
    pub source: Source,
    pub object: Value,
}

/// A field that kubectl, and therefore this reader, interprets in a way that its author probably
/// did not intend.
#[derive(Clone, Debug)]
pub struct Surprise {
    pub source: Source,
    /// The document's `metadata.name`.
    pub name: String,
    pub field: String,
    pub message: &'static str,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Source {
    pub file: PathBuf,
    /// The document's position in the file, counted from 1. Empty documents are not counted.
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

    /// The string at a JSON pointer. Empty if there is no string there.
    pub fn text(&self, pointer: &str) -> &str {
        self.object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }
}

/// Reads a file, `-` for standard input, or a folder's `.yaml`, `.yml` and `.json` files by name.
/// Kustomize's and Helm's own files in a folder are no manifests, and are passed over.
/// Each [`Surprise`] is logged.
pub fn read(path: &Path, recursive: bool) -> Result<Vec<Manifest>, Error> {
    let mut surprises = Vec::new();
    let manifests = read_with_surprises(path, recursive, &mut surprises)?;
    for Surprise { source, field, message, .. } in surprises {
        tracing::warn!("{source}: {field}: {message}");
    }
    Ok(manifests)
}

/// As [`read`], but adds each [`Surprise`] to `surprises` instead of logging it.
pub fn read_with_surprises(
    path: &Path,
    recursive: bool,
    surprises: &mut Vec<Surprise>,
) -> Result<Vec<Manifest>, Error> {
    let unreadable = |cause| Error::Read { path: path.into(), cause };
    if path == Path::new("-") {
        return parse(Path::new("standard input"), io::stdin(), surprises);
    }
    if !path.is_dir() {
        return parse(path, File::open(path).map_err(unreadable)?, surprises);
    }
    let mut entries =
        fs::read_dir(path).and_then(Iterator::collect::<io::Result<Vec<_>>>).map_err(unreadable)?;
    entries.sort_by_key(fs::DirEntry::path);
    let mut manifests = Vec::new();
    // Skip hidden entries. They belong to an editor or to git, or are the second copy of the files
    // in a mounted ConfigMap.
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
            manifests.extend(read_with_surprises(&path, recursive, surprises)?);
        }
    }
    Ok(manifests)
}

fn parse(
    path: &Path,
    input: impl Read,
    surprises: &mut Vec<Surprise>,
) -> Result<Vec<Manifest>, Error> {
    let unreadable = |cause| Error::Read { path: path.into(), cause };
    let too_large = |what: String| unreadable(io::Error::other(format!("it has {what}")));
    let (mut bytes, most) = (Vec::new(), MAX_MEBIBYTES << 20);
    input.take(most as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() > most {
        return Err(too_large(format!("more than the limit of {MAX_MEBIBYTES} MiB; split it")));
    }
    // If the file has a byte order mark, this also decodes UTF-16, which PowerShell's `>` writes
    // and kubectl accepts.
    let (text, _, false) = encoding_rs::UTF_8.decode(&bytes) else {
        return Err(Error::Encoding(path.into()));
    };
    let documents =
        syntax::documents(&text).map_err(|cause| match syntax::passed_limit(&cause) {
            Some(limit) => too_large(limit),
            None => Error::Syntax { path: path.into(), cause },
        })?;

    let mut manifests = Vec::new();
    for (syntax::Node { value: mut document, overridden }, number) in documents.into_iter().zip(1..)
    {
        surprises.extend(overridden.iter().map(|field| Surprise {
            source: Source { file: path.into(), document: number, item: None },
            name: document["metadata"]["name"].as_str().unwrap_or_default().into(),
            field: field.trim_start_matches('.').into(),
            message: "kubectl lets the << after this field replace it; move the << above it",
        }));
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
    fn a_large_file_is_read_and_a_limit_that_is_passed_is_named() {
        let object = "apiVersion: v1\nkind: A\n";
        let commented = format!("{object}list:\n-\n{}  a: 1\n---\n", "# note\n".repeat(40));
        assert_eq!(kinds(commented.repeat(2000)).unwrap().len(), 2000);
        let laughs = (1..30).map(|i| format!("a{i}: &a{i} [*a{0}, *a{0}, *a{0}]\n", i - 1));
        for (content, expected) in [
            (format!("{object}---\n").repeat(50_001), "more than the limit of 50000 documents"),
            (format!("a: {}{}", "[".repeat(200), "]".repeat(200)), "limit of 128 levels"),
            (format!("a0: &a0 x\n{}", String::from_iter(laughs)), "limit of 4000000 values"),
        ] {
            let error = kinds(content).unwrap_err();
            assert!(error.contains(expected) && !error.contains("not valid"), "{error}");
        }
        let endless = parse(Path::new("pipe"), io::repeat(b' '), &mut Vec::new()).unwrap_err();
        assert!(endless.to_string().contains("pipe: it has more than the limit of 64 MiB"));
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
