//! Printing a report. Colours are dropped unless a terminal shows them.

use std::{
    fmt::{self, Display},
    io::{self, Write},
};

use anstyle::{AnsiColor, Style};
use serde::Serialize;

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const ODD: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();
pub const STRONG: Style = Style::new().bold();

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

#[derive(Clone, Copy)]
pub struct Printer(pub Option<Format>);

impl Printer {
    pub fn render(self, report: &(impl Serialize + Display)) -> anyhow::Result<String> {
        Ok(match self.0 {
            None => report.to_string(),
            Some(Format::Json) => serde_json::to_string_pretty(report)? + "\n",
            Some(Format::Yaml) => serde_saphyr::to_string(report)?,
        })
    }

    pub fn print(self, report: &(impl Serialize + Display)) -> anyhow::Result<()> {
        Ok(write(&self.render(report)?)?)
    }
}

pub fn write(text: &str) -> io::Result<()> {
    let mut stdout = anstream::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush())
}

/// Reports of one kind. For people, an empty line stands between them.
#[derive(Serialize)]
pub struct Items<T> {
    pub items: Vec<T>,
}

impl<T: Display> Display for Items<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut items = self.items.iter().enumerate();
        items.try_for_each(|(i, item)| write!(f, "{}{item}", if i == 0 { "" } else { "\n" }))
    }
}

/// Rows in columns that are as wide as their widest cell.
pub fn table(f: &mut fmt::Formatter<'_>, indent: &str, rows: &[Vec<String>]) -> fmt::Result {
    let width = |cell: &String| {
        anstream::adapter::strip_str(cell).map(|part| part.chars().count()).sum::<usize>()
    };
    let columns = 0..rows.iter().map(Vec::len).max().unwrap_or(0);
    let widest = |i: usize| rows.iter().filter_map(|row| row.get(i)).map(width).max().unwrap_or(0);
    let widths: Vec<_> = columns.map(widest).collect();
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(&widths);
        let cells =
            cells.map(|(cell, widest)| format!("{cell}{}", " ".repeat(widest - width(cell) + 2)));
        writeln!(f, "{indent}{}", cells.collect::<String>().trim_end())
    })
}

/// A value as YAML, with each line indented.
pub fn yaml(f: &mut fmt::Formatter<'_>, indent: &str, value: &impl Serialize) -> fmt::Result {
    let text = serde_saphyr::to_string(value).map_err(|_| fmt::Error)?;
    text.lines().try_for_each(|line| writeln!(f, "{indent}{line}"))
}

/// Where a command has looked. The namespace is empty if it has looked in all.
pub fn place(namespace: &str) -> String {
    match namespace {
        "" => "any namespace".into(),
        name => format!("namespace {name}"),
    }
}
