//! From a step to the command that it runs.

use std::time::Duration;

use super::{
    Exec, Flaw,
    template::{Syntax, Variables, render},
};

const DEFAULT_SECONDS: i32 = 10;
const MAX_SECONDS: i32 = 120;
/// The most bytes of all arguments together, since they are sent in a URL.
const MAX_ARGUMENT_BYTES: usize = 64 << 10;

/// An `exec` with its variables filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct Command {
    pub container: String,
    /// The program comes first.
    pub arguments: Vec<String>,
    pub stdin: Option<String>,
    pub timeout: Duration,
}

impl Command {
    pub fn new(exec: &Exec, variables: Variables<'_>) -> Result<Self, Flaw> {
        let flaw = |field: &str, why: String| Flaw::new(format!("exec.{field}"), why);
        let argument = |(i, template): (usize, &String)| {
            let text =
                render(template, Syntax::of_argument(template), variables).and_then(|text| {
                    if text.contains('\0') {
                        return Err("has a NUL, which no argument can hold".into());
                    }
                    Ok(text)
                });
            text.map_err(|why| flaw(&format!("command[{i}]"), why))
        };
        let arguments: Vec<_> =
            exec.command.iter().enumerate().map(argument).collect::<Result<_, _>>()?;
        if arguments.iter().map(String::len).sum::<usize>() > MAX_ARGUMENT_BYTES {
            return Err(flaw(
                "command",
                format!("is over {} KiB; use stdin", MAX_ARGUMENT_BYTES >> 10),
            ));
        }
        let stdin = exec.stdin.as_ref().map(|text| render(text, Syntax::of_stdin(text), variables));
        let seconds = exec.timeout_seconds.unwrap_or(DEFAULT_SECONDS);
        if !(1..=MAX_SECONDS).contains(&seconds) {
            return Err(flaw("timeoutSeconds", format!("must be from 1 to {MAX_SECONDS}")));
        }
        Ok(Self {
            container: exec.container.clone(),
            arguments,
            stdin: stdin.transpose().map_err(|why| flaw("stdin", why))?,
            timeout: Duration::from_secs(seconds.unsigned_abs().into()),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_value_is_one_argument_whatever_it_holds() {
        let exec = Exec { command: vec!["set".into(), "v=${value}".into()], ..Exec::default() };
        let with =
            |value: &str| Command::new(&exec, &|_| Ok(json!(value))).map(|one| one.arguments);
        for value in ["", "a b", "'; DROP --", "$(id) ${key} \"\n"] {
            assert_eq!(with(value), Ok(vec!["set".into(), format!("v={value}")]));
        }
        assert!(with("a\0b").unwrap_err().why.contains("NUL"));
        assert!(with(&"x".repeat(70_000)).unwrap_err().why.contains("over 64 KiB"));
    }
}
