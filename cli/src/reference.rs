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
    let (kind, name) = (kind.to_lowercase(), name.to_owned());
    let (kind, group) = kind.split_once('.').unwrap_or((&kind, ""));
    let kind = match kind {
        "po" | "pod" | "pods" => return Ok(Reference::Pod(name)),
        "ws" | "workloadspread" | "workloadspreads" => return Ok(Reference::Spread(name)),
        "policy" | "spreadpolicy" | "spreadpolicies" => return Ok(Reference::Policy(name)),
        "deploy" => "deployment",
        "rs" => "replicaset",
        "sts" => "statefulset",
        "cj" => "cronjob",
        other => other.trim_end_matches('s'),
    };
    let is_it = |known: &Kind| {
        known.name().eq_ignore_ascii_case(kind) && (group.is_empty() || group == known.group())
    };
    let kind = Kind::known()
        .find(is_it)
        .ok_or("write a kind such as deploy, sts, job, cronjob, ws or policy before the /")?;
    Ok(Reference::Workload(Target { kind, name }))
}
