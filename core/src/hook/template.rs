//! Filling `${variables}` into a text, with each value escaped for the syntax around it.

use std::cell::RefCell;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// A variable's value by its name, or why it has none. A string is text, and anything else JSON.
pub type Variables<'a> = &'a dyn Fn(&str) -> Result<Value, String>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Syntax {
    Text,
    /// A path, a query or a form.
    Url,
    Json,
    Pattern,
    /// A language that we cannot escape for, such as YAML or SQL. A value there must be a plain word.
    Unescapable,
}

impl Syntax {
    /// A body that is one variable and nothing else is a whole document, and is sent as it is.
    pub(crate) fn of_body(content_type: &str, body: &str) -> Self {
        let media_type =
            content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
        match media_type.as_str() {
            _ if is_whole(body) => Self::Text,
            "application/x-www-form-urlencoded" => Self::Url,
            json if json.ends_with("/json") || json.ends_with("+json") => Self::Json,
            other if ["yaml", "sql", "xml"].iter().any(|one| other.contains(one)) => {
                Self::Unescapable
            }
            _ => Self::Text,
        }
    }

    /// An argument with a space or a quote in it is taken for a statement or a script.
    pub(crate) fn of_argument(argument: &str) -> Self {
        let is_statement =
            argument.contains(|one: char| one.is_whitespace() || "'\"".contains(one));
        if is_statement { Self::of_stdin(argument) } else { Self::Text }
    }

    pub(crate) fn of_stdin(text: &str) -> Self {
        if is_whole(text) { Self::Text } else { Self::Unescapable }
    }
}

pub fn is_whole(body: &str) -> bool {
    let rest = body.trim().strip_prefix("${");
    rest.is_some_and(|rest| rest.find('}') == Some(rest.len().saturating_sub(1)))
}

/// The names of the variables in a text.
pub fn names(template: &str) -> Vec<String> {
    let found = RefCell::new(Vec::new());
    let note = |name: &str| {
        found.borrow_mut().push(name.to_owned());
        Ok(Value::Null)
    };
    drop(render(template, Syntax::Text, &note));
    found.into_inner()
}

/// Fills in the variables in one pass, so that nothing in a value is taken for a variable. `$${` stands
/// for `${`.
pub fn render(template: &str, syntax: Syntax, variables: Variables<'_>) -> Result<String, String> {
    let (mut rendered, mut rest, mut quoted) = (String::new(), template, Quoted::default());
    while let Some((before, after)) = rest.split_once("${") {
        quoted.read(before);
        rendered += before;
        rest = after;
        if before.ends_with('$') {
            rendered.push('{');
            continue;
        }
        let (name, after) =
            after.split_once('}').ok_or("a ${ is not closed; write $${ for the text")?;
        let value = variables(name)?;
        if syntax == Syntax::Unescapable && !is_kubernetes_name(name) && !is_plain(&value) {
            return Err(format!(
                "${{{name}}} is not a plain word, and cannot be escaped there; send JSON, or pass it as \
                 an argument of its own"
            ));
        }
        rendered += &escape(&value, syntax, quoted.is_open);
        rest = after;
    }
    Ok(rendered + rest)
}

/// Whether a variable is made of Kubernetes' names and addresses, and so cannot hold arbitrary text.
pub(crate) fn is_kubernetes_name(variable: &str) -> bool {
    variable.starts_with("pod.") || ["member", "peers", "unit", "version"].contains(&variable)
}

/// Whether no language would take any part of the value for syntax.
fn is_plain(value: &Value) -> bool {
    let is_word = |text: &str| {
        !text.contains("--")
            && text.chars().all(|one| one.is_alphanumeric() || "._-+/:@=".contains(one))
    };
    match value {
        Value::String(text) => is_word(text),
        Value::Array(all) => all.iter().all(is_plain),
        Value::Object(all) => all.iter().all(|(key, value)| is_word(key) && is_plain(value)),
        _ => true,
    }
}

fn escape(value: &Value, syntax: Syntax, in_string: bool) -> String {
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    let is_scalar = || matches!(serde_json::from_str(&text), Ok(Value::Number(_) | Value::Bool(_)));
    match syntax {
        Syntax::Text | Syntax::Unescapable => text,
        // As a whole segment, `.` or `..` would change the path that it is in.
        Syntax::Url if text == "." || text == ".." => text.replace('.', "%2E"),
        Syntax::Url => utf8_percent_encode(&text, RESERVED).to_string(),
        Syntax::Pattern => regex_lite::escape(&text),
        Syntax::Json if !in_string && (!value.is_string() || is_scalar()) => text,
        Syntax::Json => {
            let quoted = Value::String(text).to_string();
            if in_string { quoted[1..quoted.len() - 1].into() } else { quoted }
        }
    }
}

/// Whether the JSON so far ends within a string.
#[derive(Default)]
struct Quoted {
    is_open: bool,
    is_escaped: bool,
}

impl Quoted {
    fn read(&mut self, json: &str) {
        for character in json.chars() {
            let was_escaped = std::mem::take(&mut self.is_escaped);
            self.is_escaped = character == '\\' && !was_escaped;
            self.is_open ^= character == '"' && !was_escaped;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const AWKWARD: &str = "a \"b\"\n${c}/&=\\";

    fn rendered(template: &str, syntax: Syntax) -> Result<String, String> {
        let variables = json!({"text": AWKWARD, "number": "10", "list": ["x"], "up": ".."});
        render(template, syntax, &|name| variables.get(name).cloned().ok_or(format!("no {name}")))
    }

    #[test]
    fn json_gets_each_value_whole_within_a_string_or_without() {
        let template = r#"{"a\"": "<${text}>", "b": ${text}, "c": ${number}, "d": "${number}", "e": ${list}, "f": "${list}"}"#;
        assert_eq!(
            serde_json::from_str::<Value>(&rendered(template, Syntax::Json).unwrap()).unwrap(),
            json!({"a\"": format!("<{AWKWARD}>"), "b": AWKWARD, "c": 10, "d": "10", "e": ["x"], "f": "[\"x\"]"})
        );
    }

    #[test]
    fn no_value_changes_a_path_a_form_or_a_pattern() {
        assert_eq!(
            rendered("/${up}/x?v=${text}", Syntax::Url).unwrap(),
            "/%2E%2E/x?v=a%20%22b%22%0A%24%7Bc%7D%2F%26%3D%5C"
        );
        let pattern =
            regex_lite::Regex::new(&rendered("^${text}${up}$", Syntax::Pattern).unwrap()).unwrap();
        assert!(
            pattern.is_match(&format!("{AWKWARD}..")) && !pattern.is_match(&format!("{AWKWARD}xy"))
        );
    }

    #[test]
    fn only_plain_words_land_among_yaml_or_sql() {
        let syntaxes = [
            Syntax::of_body("application/yaml", "a: ${text}"),
            Syntax::of_argument("SET a = '${text}'"),
            Syntax::of_argument("f('${text}')"),
            Syntax::of_stdin("a=${text}"),
        ];
        assert_eq!(syntaxes, [Syntax::Unescapable; 4]);
        assert_eq!(
            [Syntax::of_argument("a=${text}"), Syntax::of_stdin("${text}\n")],
            [Syntax::Text; 2]
        );
        assert_eq!(
            rendered("a: ${number} ${list}", Syntax::Unescapable).unwrap(),
            r#"a: 10 ["x"]"#
        );
        assert!(
            rendered("a: ${text}", Syntax::Unescapable).unwrap_err().contains("not a plain word")
        );
    }

    #[test]
    fn a_variable_is_escaped_closed_and_known() {
        assert_eq!(rendered("$${text} ${number}", Syntax::Text).unwrap(), "${text} 10");
        assert!(rendered("${text", Syntax::Text).unwrap_err().contains("not closed"));
        assert_eq!(rendered("${other}", Syntax::Text).unwrap_err(), "no other");
    }

    #[test]
    fn the_content_type_decides_unless_the_body_is_one_variable() {
        let syntaxes = [
            ("Application/JSON; charset=utf-8", "[${a}]"),
            ("application/x-www-form-urlencoded", "a=${a}"),
            ("text/plain", "x"),
            ("application/json", "${a}\n"),
            ("application/json", "${a}${b}"),
        ];
        assert_eq!(
            syntaxes.map(|(type_, body)| Syntax::of_body(type_, body)),
            [Syntax::Json, Syntax::Url, Syntax::Text, Syntax::Text, Syntax::Json]
        );
    }
}
