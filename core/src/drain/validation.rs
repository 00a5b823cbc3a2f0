use super::DrainHook;
use crate::{hook, spread::Violations, validation::Findings};

pub fn check(drain: &DrainHook, found: &mut Findings) {
    hook::validation::check(&drain.hook, &drain.undo, "spec.drain", &|_| None, found);
    if drain.timeout_seconds.is_some_and(|seconds| seconds <= 0) {
        found.errors.add("spec.drain.timeoutSeconds", "must be above 0");
    }
}

pub(crate) fn check_new(
    field: &str,
    drain: Option<&DrainHook>,
    stored: Option<&DrainHook>,
    wrong: &mut Violations,
) {
    let Some(drain) = drain else { return };
    let stored = stored.map(|one| [&one.hook.steps[..], &one.undo].concat()).unwrap_or_default();
    hook::validation::check_new(&format!("{field}.steps"), &drain.hook.steps, &stored, wrong);
    hook::validation::check_new(&format!("{field}.undo"), &drain.undo, &stored, wrong);
}
