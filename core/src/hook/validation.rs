//! A hook is checked by preparing its requests for a made-up pod.

use std::net::Ipv4Addr;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};

use super::{
    Captures, Command, Exec, Expectation, Flaw, Hook, HookContext, Request, Round, Step, Variables,
    api::is_unset,
    template::{self, Syntax},
};
use crate::{
    api::marks,
    objects::Endpoint,
    spread::Violations,
    validation::{Findings, check_name},
};

const MAX_STEPS: usize = 16;
/// The most headers, alternatives and captures that a step may have, of each.
const MAX_ENTRIES: usize = 32;
/// The most patterns in a whole hook. Each is compiled whenever the hook is checked.
const MAX_PATTERNS: usize = 128;
const SHELLS: [&str; 6] = ["sh", "bash", "dash", "ash", "ksh", "zsh"];

/// `more` gives the values of the variables that the hook's kind adds.
pub fn check(
    hook: &Hook,
    undo: &[Step],
    field: &str,
    more: &dyn Fn(&str) -> Option<Result<Value, String>>,
    Findings { errors: wrong, warnings }: &mut Findings,
) {
    if hook.every_pod && hook.service.is_none() {
        wrong.add(format!("{field}.everyPod"), "needs service, whose pods it calls");
    }
    let is_port = match &hook.port {
        IntOrString::Int(number) => (1..=65_535).contains(number),
        IntOrString::String(name) => marks::is_domain(name) && name.parse::<u64>().is_err(),
    };
    let needs_port = hook.steps.iter().chain(undo).any(|step| step.exec.is_none());
    if !is_port && (needs_port || !is_unset(&hook.port)) {
        wrong.add(
            format!("{field}.port"),
            "must be a number from 1 to 65535, without quotes, or a container port's name",
        );
    }
    let ca = hook.tls.as_ref().map(|tls| &tls.ca_config_map);
    for (part, name) in [
        ("service", hook.service.as_ref()),
        ("authSecret", hook.auth_secret.as_ref()),
        ("tls.caConfigMap", ca),
        ("tls.clientSecret", hook.tls.as_ref().and_then(|tls| tls.client_secret.as_ref())),
    ] {
        if let Some(name) = name {
            check_name(&format!("{field}.{part}"), name, wrong);
        }
    }
    let server_name = hook.tls.as_ref().and_then(|tls| tls.server_name.as_deref());
    if server_name.is_some_and(|name| !marks::is_domain(name)) {
        wrong.add(format!("{field}.tls.serverName"), "must be a DNS name in lower case");
    }
    if hook.steps.is_empty() || hook.steps.len().max(undo.len()) > MAX_STEPS {
        let message = format!("must have 1 to {MAX_STEPS} steps, and no more than that to undo");
        return wrong.add(field, message);
    }
    let patterns = |step: &Step| {
        let expected = step.expect.iter().flat_map(|one| [&one.matches, &one.not_matches]);
        expected.flatten().count() + step.capture.len()
    };
    let patterns: usize = hook.steps.iter().chain(undo).map(patterns).sum();
    if patterns > MAX_PATTERNS {
        let message =
            format!("has {patterns} patterns, and may have {MAX_PATTERNS}; join some with |");
        return wrong.add(field, message);
    }

    let pod = &Endpoint { ip: Some(Ipv4Addr::LOCALHOST.into()), ..Endpoint::default() };
    let context =
        HookContext { hook, pod, unit: "unit", peers: &[], cluster_domain: "cluster.local" };
    if let Err(why) = context.member(pod) {
        return wrong.add(format!("{field}.member"), why);
    }
    let changes = json!({"changed": "1", "removed": null});
    for (list, steps) in [("steps", &hook.steps[..]), ("undo", undo)] {
        let mut captures = Captures::new();
        for (i, step) in steps.iter().enumerate() {
            let field = |part: &str| format!("{field}.{list}[{i}].{part}");
            if step.for_each.is_some() && more("changes").is_none() {
                wrong.add(field("forEach"), "is for a ConfigSync; a drain has no parameters");
            }
            let round = Round::all(step, &changes).pop().unwrap_or_default();
            let variables = |name: &str| match name.strip_prefix("secret.") {
                Some(_) if hook.auth_secret.is_some() => Ok(json!("1")),
                Some(_) => Err(format!("${{{name}}} needs authSecret")),
                None => (round.variable(name, &captures).or_else(|| more(name)))
                    .unwrap_or_else(|| context.variable(name)),
            };
            if let Err(Flaw { field: part, why }) = check_step(step, &variables) {
                wrong.add(field(&part), why);
            }
            for flaw in unescaped(step) {
                warnings.add(field(&flaw.field), flaw.why);
            }
            captures.extend(step.capture.keys().map(|name| (name.clone(), "1".into())));
        }
    }
}

fn check_step(step: &Step, variables: Variables<'_>) -> Result<(), Flaw> {
    let flaw = |field: &str, why: &str| Err(Flaw::new(field, why));
    let entries = [
        ("headers", step.headers.len()),
        ("expect", step.expect.len()),
        ("capture", step.capture.len()),
    ];
    if let Some((field, _)) = entries.into_iter().find(|(_, count)| *count > MAX_ENTRIES) {
        return flaw(field, &format!("may have {MAX_ENTRIES} entries at most"));
    } else if !step.capture.keys().all(|name| !name.is_empty() && marks::is_label_value(name)) {
        return flaw("capture", "must have names of letters, digits, '-', '_' and '.'");
    } else if step.for_each.is_some() && !step.capture.is_empty() {
        return flaw(
            "capture",
            "would differ for each parameter; move it to a step without forEach",
        );
    }
    let Some(exec) = &step.exec else { return Request::new(step, variables).map(drop) };
    let has_request =
        [&step.method, &step.body, &step.content_type].iter().any(|one| one.is_some());
    if has_request || !step.path.is_empty() || !step.headers.is_empty() {
        return flaw(
            "exec",
            "stands in for a request; remove method, path, headers, body and contentType",
        );
    }
    check_exec(exec)?;
    Command::new(exec, variables)?;
    Expectation::new(step, variables).map(drop)
}

fn check_exec(Exec { container, command, stdin, .. }: &Exec) -> Result<(), Flaw> {
    let flaw = |field: &str, why: &str| Err(Flaw::new(format!("exec.{field}"), why));
    if !marks::is_domain(container) {
        return flaw("container", "must be the name of a container");
    }
    match command.first() {
        None => return flaw("command", "must list a program and its arguments"),
        Some(program) if program.is_empty() || program.contains(char::is_whitespace) => {
            return flaw(
                "command[0]",
                "must be the program alone, since no shell splits it; make each argument an item",
            );
        }
        Some(program) if has_free_text(program) => {
            return flaw("command[0]", "must not be chosen by a variable");
        }
        Some(_) => {}
    }
    if let Some(i) = command.iter().position(|argument| argument.contains("${secret.")) {
        return flaw(
            &format!("command[{i}]"),
            "would put a secret in the API server's audit log; use stdin",
        );
    }
    let is_shell =
        |argument: &String| SHELLS.contains(&argument.rsplit('/').next().unwrap_or_default());
    let Some(shell) = command.iter().position(is_shell) else { return Ok(()) };
    let has_free_text = |text: &str| has_free_text(text) || text.contains("${peers}");
    let is_option = |argument: &String| argument.starts_with(['-', '+']) || argument == "pipefail";
    let fix = "has a variable in a shell's script, which would run its value; pass it as a further argument, as in [sh, -c, 'app \"$1\"', sh, '${value}']";
    match command.iter().enumerate().skip(shell + 1).find(|(_, argument)| !is_option(argument)) {
        Some((i, script)) if has_free_text(script) => flaw(&format!("command[{i}]"), fix),
        None if stdin.as_deref().is_some_and(has_free_text) => flaw("stdin", fix),
        _ => Ok(()),
    }
}

/// Whether the text has a variable whose value can be arbitrary text.
fn has_free_text(text: &str) -> bool {
    template::names(text).iter().any(|name| !template::is_kubernetes_name(name))
}

/// Refuses each step that puts a value among text that we cannot escape it for, unless the `stored`
/// hook already has that step. A stored step fails only when it is run with a value that is not a plain
/// word.
pub(crate) fn check_new(field: &str, steps: &[Step], stored: &[Step], wrong: &mut Violations) {
    for (i, step) in steps.iter().enumerate().filter(|(_, step)| !stored.contains(step)) {
        for Flaw { field: part, why } in unescaped(step) {
            wrong.add(format!("{field}[{i}].{part}"), why);
        }
    }
}

fn unescaped(step: &Step) -> Vec<Flaw> {
    let is_unescaped = |text: &str, syntax| syntax == Syntax::Unescapable && has_free_text(text);
    let content_type = step.content_type.as_deref().unwrap_or_default();
    if step.body.iter().any(|body| is_unescaped(body, Syntax::of_body(content_type, body))) {
        let why = "has a variable in YAML, SQL or XML, where a value cannot be escaped; send JSON, which YAML readers accept, or a body that is one variable";
        return vec![Flaw::new("body", why)];
    }
    let Some(Exec { command, stdin, .. }) = &step.exec else { return Vec::new() };
    let why = "has a variable among other text, where a value cannot be escaped; pass the value as an argument of its own, as with psql -v, or as the whole stdin";
    let arguments = command.iter().enumerate();
    let arguments =
        arguments.map(|(i, text)| (format!("exec.command[{i}]"), text, Syntax::of_argument(text)));
    let stdin = stdin.iter().map(|text| ("exec.stdin".into(), text, Syntax::of_stdin(text)));
    let found = arguments.chain(stdin).filter(|(_, text, syntax)| is_unescaped(text, *syntax));
    found.map(|(field, ..)| Flaw::new(field, why)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The errors, and then the warnings.
    fn findings(steps: Value) -> String {
        let hook = serde_json::from_value(json!({"port": 80, "steps": steps})).unwrap();
        let mut found = Findings::default();
        check(&hook, &[], "", &|name| (name == "changes").then(|| Ok(json!({}))), &mut found);
        format!("{}|{}", found.errors, found.warnings)
    }

    #[test]
    fn a_value_never_becomes_a_program_or_a_shells_script() {
        for (command, stdin, expected) in [
            (json!(["redis-cli", "set", "${key}", "${value}"]), json!(null), "|"),
            (
                json!(["sh", "-c", "app \"$1\" $${HOME} ${pod.ip}", "sh", "${value}"]),
                json!(null),
                "|",
            ),
            (json!(["psql", "-v", "v=${value}"]), json!("SELECT :'v'"), "|"),
            (json!(["redis-cli", "-x"]), json!("${value}"), "|"),
            (json!([]), json!(null), "exec.command: must list a program"),
            (json!(["redis-cli ping"]), json!(null), "command[0]: must be the program alone"),
            (json!(["${value}"]), json!(null), "command[0]: must not be chosen by a variable"),
            (
                json!(["/bin/sh", "-ec", "app ${value}"]),
                json!(null),
                "command[2]: has a variable in a shell's script",
            ),
            (
                json!(["env", "bash", "-o", "pipefail", "-c", "${value}"]),
                json!(null),
                "command[5]: has a variable in a shell's script",
            ),
            (json!(["sh"]), json!("${value}"), "stdin: has a variable in a shell's script"),
            (json!(["app", "${secret.token}"]), json!(null), "audit log"),
            (
                json!(["psql", "-c", "SET a = '${value}'"]),
                json!(null),
                "|.steps[0].exec.command[2]: has a variable among",
            ),
            (
                json!(["psql"]),
                json!("SET a = '${value}'"),
                "|.steps[0].exec.stdin: has a variable among",
            ),
        ] {
            let found = findings(
                json!([{"forEach": "Changed", "exec": {"container": "c", "command": command, "stdin": stdin}}]),
            );
            assert!(
                if expected == "|" { found == "|" } else { found.contains(expected) },
                "{command}: {found}"
            );
        }
    }

    #[test]
    fn a_value_among_yaml_or_sql_is_refused_unless_that_step_is_stored() {
        let sql = json!({"container": "c", "command": ["psql", "-c", "SET a = '${value}'"]});
        let yaml = |body| json!({"path": "/", "contentType": "application/yaml", "body": body});
        let steps =
            json!([yaml("a: ${pod.ip}"), yaml("${config}"), yaml("a: ${config.a}"), {"exec": sql}]);
        let steps: Vec<Step> = serde_json::from_value(steps).unwrap();
        let refused = |stored| {
            let mut wrong = Violations::default();
            check_new("steps", &steps, stored, &mut wrong);
            Vec::from_iter(wrong.0.into_iter().map(|one| one.field))
        };
        assert_eq!(refused(&[]), ["steps[2].body", "steps[3].exec.command[2]"]);
        assert_eq!(refused(&steps[..3]), ["steps[3].exec.command[2]"]);
    }

    #[test]
    fn a_variable_is_known_only_where_it_has_a_value() {
        let capture = json!({"path": "/", "capture": {"id": "(.)"}});
        let exec = json!({"container": "c", "command": ["a"]});
        assert_eq!(findings(json!([capture, {"path": "/${capture.id}"}])), "|");
        for (steps, expected) in [
            (json!([{"path": "/${capture.id}"}, capture]), "no earlier step captures \"id\""),
            (json!([{"path": "/", "capture": {"id": "."}}]), "capture.id: must have one group"),
            (json!([{"path": "/${key}"}]), "needs forEach"),
            (json!([{"path": "/${value}", "forEach": "Removed"}]), "needs forEach: Changed"),
            (json!([{"path": "/", "headers": {"X-Key": "${secret.key}"}}]), "needs authSecret"),
            (
                json!([{"path": "/", "headers": {"X-A": "a\r\nX-B: b"}}]),
                "headers.X-A: must be one line",
            ),
            (json!([{"path": "/", "headers": {"Content-Length": "1"}}]), "is set for each request"),
            (json!([{"path": "/", "exec": exec}]), "stands in for a request"),
            (json!([{"exec": exec, "expect": [{"status": 200}]}]), "a command has an exitCode"),
            (json!([{}]), "path: must begin with /"),
            (json!([{"path": "/", "expect": vec![json!({}); 33]}]), "expect: may have 32 entries"),
            (
                json!([{"path": "/", "expect": vec![json!({"matches": "a"}); 20_000]}]),
                "has 20000 patterns, and may have 128",
            ),
        ] {
            let found = findings(steps.clone());
            assert!(found.contains(expected), "{steps}: {found}");
        }
    }
}
