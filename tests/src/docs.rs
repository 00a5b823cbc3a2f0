//! The code blocks of the docs, so that the tests run what a reader pastes.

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
