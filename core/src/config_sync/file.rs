//! Reading the parameters from a server's own configuration file.
//!
//! A pushed value must be what the server would read from the file at its next start, so the quoting
//! is PostgreSQL's and Redis'. Readers of INI, properties and shell words each differ from both.

use std::{collections::HashMap, iter::Peekable, str::Chars};

use super::{FileFormat, Parameters};

const MAX_PARAMETERS: usize = 1000;
/// Redis adds up repeated lines of these parameters, and `CONFIG SET` takes them as one value. For
/// any other parameter the last line counts.
const ADDED_UP: [&str; 2] = ["save", "client-output-buffer-limit"];

type Text<'a> = Peekable<Chars<'a>>;

/// The lines that set no parameter, and that a server acts on only when it reads its file.
pub(super) fn directives(format: FileFormat) -> &'static [&'static str] {
    match format {
        FileFormat::Equals => &["include", "include_dir", "include_if_exists"],
        FileFormat::Space => &["include", "loadmodule", "rename-command", "user"],
    }
}

/// An error names the line but quotes no value, since a value may be a secret.
pub(super) fn parse(
    text: &str,
    format: FileFormat,
    restart_keys: &[String],
) -> Result<Parameters, String> {
    let (mut found, mut seen) = (Parameters::new(), HashMap::new());
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim_ascii).zip(1..);
    for (line, number) in lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#')) {
        let at = |why: &str| format!("line {number}: {why}");
        let (name, value) = setting(line, format).map_err(at)?;
        let mut listed =
            restart_keys.iter().map(String::as_str).chain(directives(format).iter().copied());
        let restart_key = listed.find(|key| key.eq_ignore_ascii_case(name));
        // Both servers ignore the case of a name, so the first spelling stands for all the others.
        let name = restart_key.unwrap_or(*seen.entry(name.to_ascii_lowercase()).or_insert(name));
        let is_one_of = |names: &[&str]| names.iter().any(|one| one.eq_ignore_ascii_case(name));
        let is_space = format == FileFormat::Space;
        match found.get_mut(name) {
            Some(earlier)
                if is_one_of(directives(format)) || (is_space && restart_key.is_some()) =>
            {
                *earlier += &format!("\n{value}")
            }
            Some(earlier)
                if is_space
                    && is_one_of(&ADDED_UP)
                    && !(earlier.is_empty() || value.is_empty()) =>
            {
                *earlier += &format!(" {value}")
            }
            _ => drop(found.insert(name.into(), value)),
        }
        if found.len() > MAX_PARAMETERS {
            return Err(at(&format!("a file may have {MAX_PARAMETERS} parameters at most")));
        }
    }
    Ok(found)
}

fn setting(line: &str, format: FileFormat) -> Result<(&str, String), &'static str> {
    let is_name = |one: char| one.is_ascii_alphanumeric() || "_-.".contains(one);
    let (name, rest) = line.split_at(line.find(|one| !is_name(one)).unwrap_or(line.len()));
    if line.starts_with('[') {
        return Err("sections are not read; give each its own key");
    } else if name.is_empty()
        || name.starts_with('-')
        || !(rest.is_empty() || rest.starts_with([' ', '\t', '=']))
    {
        return Err("must begin with a name, and a space or = after it");
    } else if rest.is_empty() {
        return Err("has a name and no value; write '' for an empty one");
    }
    let rest = rest.trim_ascii_start();
    let value = match (format, rest.strip_prefix('=')) {
        (FileFormat::Equals, value) => one_value(value.unwrap_or(rest).trim_ascii_start()),
        (FileFormat::Space, None) => words(rest),
        (FileFormat::Space, Some(_)) => {
            Err("has = after its name; remove it, or use the format Equals")
        }
    };
    Ok((name, value?))
}

/// Reads PostgreSQL's value, which is bare or in single quotes, and may be followed by a comment.
fn one_value(text: &str) -> Result<String, &'static str> {
    let mut rest = text.chars().peekable();
    if rest.next_if_eq(&'"').is_some() {
        return Err("has a value in double quotes; use single ones");
    } else if rest.next_if_eq(&'\'').is_none() {
        return Ok(text.split('#').next().unwrap_or_default().trim_ascii_end().into());
    }
    let mut bytes = Vec::new();
    loop {
        match rest.next().ok_or(UNCLOSED)? {
            '\'' if rest.next_if_eq(&'\'').is_none() => break,
            '\\' => match number(&mut rest, 8, 1..=3) {
                Some(byte) => bytes.push(byte),
                None => push(&mut bytes, escaped(rest.next().ok_or(UNCLOSED)?, ('f', '\x0c'))),
            },
            other => push(&mut bytes, other),
        }
    }
    match rest.find(|one| !one.is_ascii_whitespace()) {
        None | Some('#') => String::from_utf8(bytes).map_err(|_| NO_TEXT),
        Some(_) => Err("has more after the closing quote; write '' for a quote within the value"),
    }
}

/// Reads Redis' values, each of which is bare or in quotes. They are joined by one space, which is
/// how `CONFIG SET` takes several values.
fn words(text: &str) -> Result<String, &'static str> {
    let (mut rest, mut words) = (text.chars().peekable(), Vec::new());
    while let Some(first) = rest.find(|one| !one.is_ascii_whitespace()) {
        if first == '#' {
            return Err("has # after a value; give a comment its own line, or quote the value");
        }
        let (mut bytes, mut next) = (Vec::new(), Some(first));
        while let Some(one) = next.filter(|one| !one.is_ascii_whitespace()) {
            match one {
                '"' | '\'' => quoted(&mut rest, one, &mut bytes)?,
                other => push(&mut bytes, other),
            }
            next = rest.next();
        }
        words.push(String::from_utf8(bytes).map_err(|_| NO_TEXT)?);
    }
    Ok(words.join(" "))
}

fn quoted(rest: &mut Text<'_>, quote: char, bytes: &mut Vec<u8>) -> Result<(), &'static str> {
    loop {
        match rest.next().ok_or(UNCLOSED)? {
            end if end == quote => break,
            '\\' if quote == '\'' => push(bytes, rest.next_if_eq(&'\'').unwrap_or('\\')),
            '\\' => match rest.next().ok_or(UNCLOSED)? {
                'x' if let Some(byte) = number(rest, 16, 2..=2) => bytes.push(byte),
                other => push(bytes, escaped(other, ('a', '\x07'))),
            },
            other => push(bytes, other),
        }
    }
    if rest.peek().is_some_and(|next| !next.is_ascii_whitespace()) {
        return Err("has more after the closing quote; put \\ before a quote within the value");
    }
    Ok(())
}

const UNCLOSED: &str = "has a quote that is not closed";
const NO_TEXT: &str = "has escapes that are no UTF-8";

/// Takes the digits of a byte, if that many come next.
fn number(rest: &mut Text<'_>, radix: u32, digits: std::ops::RangeInclusive<usize>) -> Option<u8> {
    let found: String =
        rest.clone().take(*digits.end()).take_while(|one| one.is_digit(radix)).collect();
    let byte = u8::from_str_radix(&found, radix).ok().filter(|_| digits.contains(&found.len()))?;
    rest.nth(found.len() - 1);
    Some(byte)
}

/// The character that a letter after a backslash stands for. `own` is the one escape that only this
/// format has, as its letter and its meaning.
fn escaped(letter: char, own: (char, char)) -> char {
    let known = [('n', '\n'), ('r', '\r'), ('t', '\t'), ('b', '\x08'), own];
    known.into_iter().find(|(one, _)| *one == letter).map_or(letter, |(_, meaning)| meaning)
}

fn push(bytes: &mut Vec<u8>, character: char) {
    bytes.extend(character.encode_utf8(&mut [0; 4]).bytes());
}

#[cfg(test)]
mod tests {
    use super::{FileFormat::*, *};

    fn read(format: FileFormat, text: &str) -> String {
        let found = parse(text, format, &["user".into()]);
        found.map_or_else(
            |why| why,
            |all| all.iter().map(|(name, value)| format!("{name}<{value}>")).collect(),
        )
    }

    #[test]
    fn a_value_is_what_its_server_would_read() {
        for (format, text, expected) in [
            (
                Equals,
                "\u{feff}# c\r\n\r\n  a=1\r\nb\t= 'x # y' # c\r\nc 2MB#c\r\nd =\r\n",
                "a<1>b<x # y>c<2MB>d<>",
            ),
            (Equals, r#"a = 'it''s "a"; \'b\' \\ \n \303\251 é'"#, "a<it's \"a\"; 'b' \\ \n é é>"),
            (Equals, "a = 1\na = 2", "a<2>"),
            (
                Space,
                "\u{feff}# c\r\n save  3600 1\t300 100 \r\nb \"\"\r\nc a#b;",
                "b<>c<a#b;>save<3600 1 300 100>",
            ),
            (Space, r#"a "it's \"a\"; \\ \n \xc3\xa9 \xz #""#, "a<it's \"a\"; \\ \n é xz #>"),
            (Space, r"a 'it\'s \n'", r"a<it's \n>"),
            (Space, "user a\nUser b", "user<a\nb>"),
            (Equals, "a = 1\nA = 2\ninclude 'x'\ninclude 'y'", "a<2>include<x\ny>"),
            (Space, "a 1\na 2\nsave 1 1\nsave ''\nsave 2 2\nsave 3 3", "a<2>save<2 2 3 3>"),
            (
                Space,
                "client-output-buffer-limit normal 0 0 0\nclient-output-buffer-limit pubsub 8mb 2mb 30",
                "client-output-buffer-limit<normal 0 0 0 pubsub 8mb 2mb 30>",
            ),
        ] {
            assert_eq!(read(format, text), expected, "{text}");
        }
    }

    #[test]
    fn what_is_ambiguous_is_refused_with_its_line_and_without_its_value() {
        for (format, text, expected) in [
            (Equals, "\na = 'secret", "line 2: has a quote that is not closed"),
            (Equals, "a = 'se'cret'", "line 1: has more after the closing quote"),
            (Equals, "a = \"secret\"", "line 1: has a value in double quotes"),
            (Equals, "a: secret", "line 1: must begin with a name"),
            (Equals, "[mysqld]", "line 1: sections are not read"),
            (Equals, r"a = '\377'", "line 1: has escapes that are no UTF-8"),
            (Space, "a", "line 1: has a name and no value"),
            (Space, "a = secret", "line 1: has = after its name"),
            (Space, "a secret # why", "line 1: has # after a value"),
            (Space, "a \"se\"cret", "line 1: has more after the closing quote"),
            (
                Space,
                &String::from_iter((0..1001).map(|i| format!("a{i} 1\n"))),
                "line 1001: a file may have 1000",
            ),
        ] {
            let found = read(format, text);
            assert!(found.starts_with(expected) && !found.contains("cret"), "{text}: {found}");
        }
    }
}
