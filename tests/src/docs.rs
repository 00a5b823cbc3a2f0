//! The code blocks of the docs, so that the tests run what a reader pastes, and the generated pages.

use std::fs;

use crate::repository;

/// The first block of a page that holds this text, without its indentation.
#[track_caller]
pub fn block(page: &str, holding: &str) -> String {
    let text = fs::read_to_string(repository(page)).unwrap();
    let block = text.split("```").skip(1).step_by(2).find(|block| block.contains(holding));
    let block = block.unwrap_or_else(|| panic!("{page} has no block with {holding:?}"));
    let (code, indent) = block.rsplit_once('\n').unwrap();
    let lines = code.lines().skip(1).map(|line| line.strip_prefix(indent).unwrap_or(line));
    lines.flat_map(|line| [line, "\n"]).collect()
}

/// Every `sh` block of a page, in order.
pub fn commands(page: &str) -> Vec<String> {
    let text = fs::read_to_string(repository(page)).unwrap();
    let blocks = text.split("```").skip(1).step_by(2);
    blocks.filter_map(|block| block.strip_prefix("sh\n")).map(String::from).collect()
}

/// Fails if a page of the reference is not this text. With `GENERATE` set, it writes the page first.
#[track_caller]
pub fn expect_generated(name: &str, source: &str, text: &str) {
    let path = repository(&format!("docs/reference/{name}.md"));
    let text = format!("<!-- Generated from {source} by `make generate`. -->\n\n{text}");
    if std::env::var_os("GENERATE").is_some() {
        fs::write(&path, &text).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap() == text,
        "{name}.md is out of date; run `make generate`"
    );
}

/// The text as one cell of a table.
pub fn cell(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ").replace('|', "\\|").replace('<', "&lt;")
}
