//! What the answer to a step means.

use regex_lite::{Regex, RegexBuilder};

use super::{
    Captures, Expect, Flaw, Step,
    template::{Syntax, Variables, render},
};

/// Matching takes time in proportion to a pattern's size.
const MAX_PATTERN_BYTES: usize = 64 << 10;
const MAX_CAPTURE_BYTES: usize = 8 << 10;

#[derive(Clone, Debug)]
pub struct Expectation {
    alternatives: Vec<Alternative>,
    captures: Vec<(String, Regex)>,
    is_command: bool,
}

#[derive(Clone, Debug, Default)]
struct Alternative {
    /// The HTTP status, or the exit code.
    code: Option<i32>,
    matches: Option<Regex>,
    not_matches: Option<Regex>,
    is_done: bool,
}

/// What an answer means for the hook. No message quotes the reply.
#[derive(Clone, Debug, PartialEq)]
pub enum Judgement {
    Passed(Captures),
    /// The whole hook has passed.
    Done,
    /// The status or exit code was as expected, but the reply is not yet the awaited one.
    Pending(String),
    Failed(String),
}

impl Expectation {
    pub fn new(step: &Step, variables: Variables<'_>) -> Result<Self, Flaw> {
        let is_command = step.exec.is_some();
        let alternative = |(i, expect)| {
            Alternative::new(expect, is_command, variables)
                .map_err(|Flaw { field, why }| Flaw::new(format!("expect[{i}].{field}"), why))
        };
        let mut alternatives: Vec<_> =
            step.expect.iter().enumerate().map(alternative).collect::<Result<_, _>>()?;
        if alternatives.is_empty() {
            alternatives.push(Alternative::default());
        }
        let capture =
            |(name, template): (&String, &String)| {
                let pattern =
                    compile(template, variables).and_then(|pattern| match pattern.captures_len() {
                        2 => Ok(pattern),
                        _ => Err("must have one group, in parentheses; write any other as (?:...)"
                            .into()),
                    });
                pattern
                    .map(|pattern| (name.clone(), pattern))
                    .map_err(|why| Flaw::new(format!("capture.{name}"), why))
            };
        let captures = step.capture.iter().map(capture).collect::<Result<_, _>>()?;
        Ok(Self { alternatives, captures, is_command })
    }

    /// `code` is the HTTP status, or the exit code. The first alternative that holds decides.
    pub fn judge(&self, code: i32, reply: &str) -> Judgement {
        let is_success = if self.is_command { code < 1 } else { code < 400 };
        match self.accepting(code, reply) {
            Some(alternative) if alternative.is_done => Judgement::Done,
            Some(_) => self.capture(reply),
            // A step may expect an error with a certain reply, such as a 400 that says "already
            // started". That error with any other reply is a failure, and not a wait.
            None if self.expects(code) && is_success => {
                Judgement::Pending("the reply does not match yet".into())
            }
            None if self.is_command => Judgement::Failed(format!("the exit code was {code}")),
            None => Judgement::Failed(format!("the answer was HTTP {code}")),
        }
    }

    /// Whether [`judge`](Self::judge) searches the reply, which can take long.
    pub fn has_patterns(&self) -> bool {
        let searches = |one: &Alternative| one.matches.is_some() || one.not_matches.is_some();
        !self.captures.is_empty() || self.alternatives.iter().any(searches)
    }

    fn expects(&self, code: i32) -> bool {
        self.alternatives.iter().any(|alternative| self.has_code(alternative, code))
    }

    fn accepting(&self, code: i32, reply: &str) -> Option<&Alternative> {
        self.alternatives.iter().find(|alternative| {
            self.has_code(alternative, code)
                && alternative.matches.as_ref().is_none_or(|pattern| pattern.is_match(reply))
                && !alternative.not_matches.as_ref().is_some_and(|pattern| pattern.is_match(reply))
        })
    }

    fn has_code(&self, alternative: &Alternative, code: i32) -> bool {
        let usual = if self.is_command { 0..1 } else { 200..300 };
        alternative.code.map_or(usual.contains(&code), |expected| expected == code)
    }

    fn capture(&self, reply: &str) -> Judgement {
        let mut found = Captures::new();
        for (name, pattern) in &self.captures {
            match pattern.captures(reply).and_then(|groups| groups.get(1)) {
                None => return Judgement::Pending(format!("the reply has no {name} to capture")),
                Some(text) if text.len() > MAX_CAPTURE_BYTES => {
                    return Judgement::Failed(format!(
                        "{name} is over {} KiB",
                        MAX_CAPTURE_BYTES >> 10
                    ));
                }
                Some(text) => found.insert(name.clone(), text.as_str().into()),
            };
        }
        Judgement::Passed(found)
    }
}

impl Alternative {
    fn new(expect: &Expect, is_command: bool, variables: Variables<'_>) -> Result<Self, Flaw> {
        let flaw = |field: &str, why: &str| Err(Flaw::new(field, why));
        let code = match (is_command, expect.status, expect.exit_code) {
            (true, Some(_), _) => {
                return flaw("status", "is for requests; a command has an exitCode");
            }
            (false, _, Some(_)) => {
                return flaw("exitCode", "is for commands; a request has a status");
            }
            (_, Some(..200 | 600..), _) => return flaw("status", "must be from 200 to 599"),
            (_, _, Some(..0 | 256..)) => return flaw("exitCode", "must be from 0 to 255"),
            (_, status, exit_code) => status.or(exit_code),
        };
        let pattern = |field: &str, template: &Option<String>| {
            let compiled = template.as_ref().map(|template| compile(template, variables));
            compiled.transpose().map_err(|why| Flaw::new(field, why))
        };
        Ok(Self {
            code,
            matches: pattern("matches", &expect.matches)?,
            not_matches: pattern("notMatches", &expect.not_matches)?,
            is_done: expect.done,
        })
    }
}

fn compile(template: &str, variables: Variables<'_>) -> Result<Regex, String> {
    let pattern = render(template, Syntax::Pattern, variables)?;
    let compiled = RegexBuilder::new(&pattern).size_limit(MAX_PATTERN_BYTES).build();
    compiled.map_err(|error| format!("is no regular expression: {error}"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{Judgement::*, *};

    fn expectation(step: Value) -> Expectation {
        Expectation::new(&serde_json::from_value(step).unwrap(), &|_| Ok(json!("a.b"))).unwrap()
    }

    #[test]
    fn any_alternative_lets_a_step_pass_and_the_default_is_2xx() {
        let default = expectation(json!({}));
        assert_eq!(
            [204, 302, 500].map(|status| default.accepting(status, "").is_some()),
            [true, false, false]
        );
        let either = expectation(
            json!({"expect": [{"notMatches": "busy"}, {"status": 400, "matches": "^${member}$"}]}),
        );
        let replies = [(200, "idle"), (200, "busy"), (400, "a.b"), (400, "axb"), (500, "a.b")];
        assert_eq!(
            replies.map(|(status, reply)| either.accepting(status, reply).is_some()),
            [true, false, true, false, false]
        );
    }

    #[test]
    fn a_command_captures_or_ends_the_hook_and_a_failure_is_never_taken_for_that() {
        let list = expectation(json!({
            "exec": {"container": "c", "command": ["list"]},
            "expect": [{"notMatches": " ${member}\\b", "done": true}, {}],
            "capture": {"id": "(?m)^([0-9a-f]+) ${member}$"},
        }));
        assert_eq!(list.judge(0, "1f axb\n2e a.b\n"), Passed([("id".into(), "2e".into())].into()));
        assert_eq!(list.judge(0, "1f axb\n"), Done);
        assert_eq!(list.judge(0, "? a.b\n"), Pending("the reply has no id to capture".into()));
        assert_eq!(list.judge(1, "no route"), Failed("the exit code was 1".into()));
        assert_eq!(
            list.judge(0, &format!("{} a.b", "f".repeat(9000))),
            Failed("id is over 8 KiB".into())
        );
    }
}
