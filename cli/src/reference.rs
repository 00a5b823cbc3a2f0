//! What a command is pointed at: `NAME`, or `KIND/NAME` as in kubectl.

use spread_core::{
    api::marks::is_domain,
    objects::{Kind, Target},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Reference {
    /// A name without a kind. Each command has its own default kind.
    Bare(String),
    Pod(String),
    Spread(String),
    Policy(String),
    Workload(Target),
}

pub fn parse(text: &str) -> Result<Reference, String> {
    let Some((kind, name)) = text.split_once('/') else { return Ok(Reference::Bare(text.into())) };
    if !is_domain(name) {
        return Err(format!("{name:?} cannot be the name of an object"));
    }
    let (written, group) = kind.split_once('.').unwrap_or((kind, ""));
    let (kind, group, name) = (written.to_lowercase(), group.to_lowercase(), name.to_owned());
    let kind = match kind.as_str() {
        "po" | "pod" | "pods" => return Ok(Reference::Pod(name)),
        "ws" | "workloadspread" | "workloadspreads" => return Ok(Reference::Spread(name)),
        "policy" | "spreadpolicy" | "spreadpolicies" => return Ok(Reference::Policy(name)),
        "deploy" => "deployment",
        "rs" => "replicaset",
        "sts" => "statefulset",
        "cj" => "cronjob",
        "ro" => "rollout",
        other => other.trim_end_matches('s'),
    };
    let is_it = |known: &Kind| {
        known.name().eq_ignore_ascii_case(kind) && (group.is_empty() || group == known.group())
    };
    let kind = Kind::known()
        .find(is_it)
        .or_else(|| Kind::in_group(&group, written))
        .ok_or("write a kind such as deploy, sts, job, cronjob, ws or policy before the /")?;
    Ok(Reference::Workload(Target { kind, name }))
}

/// Whether a workload that was [parsed](parse) is this target. A custom kind may have been written
/// in lower case, as kubectl prints it.
pub fn is_same(parsed: &Target, target: &Target) -> bool {
    parsed.name == target.name
        && parsed.kind.group() == target.kind.group()
        && parsed.kind.name().eq_ignore_ascii_case(target.kind.name())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workload_of_any_kind_is_named_as_in_kubectl() {
        let names = |text: &str, group: &str, kind: &str| {
            let target = Target { kind: Kind::in_group(group, kind).unwrap(), name: "web".into() };
            matches!(parse(text), Ok(Reference::Workload(parsed)) if is_same(&parsed, &target))
        };
        assert!(names("deploy/web", "apps", "Deployment"));
        assert!(names("ro/web", "argoproj.io", "Rollout"));
        assert!(names("statefulsets.apps.kruise.io/web", "apps.kruise.io", "StatefulSet"));
        assert!(names("fleet.example.io/web", "example.io", "Fleet"));
        assert!(!names("sts/web", "apps.kruise.io", "StatefulSet"));
        assert!(!names("deploy/api", "apps", "Deployment"));
    }
}
