use super::DrainHook;
use crate::{hook, validation::Findings};

pub fn check(drain: &DrainHook, found: &mut Findings) {
    hook::validation::check(&drain.hook, &drain.undo, "spec.drain", &|_| None, found);
    if drain.timeout_seconds.is_some_and(|seconds| seconds <= 0) {
        found.errors.add("spec.drain.timeoutSeconds", "must be above 0");
    }
}
