//! Completion for `kubectl spread`. kubectl runs `kubectl_complete-spread` with the words so far.

use std::{path::Path, process::ExitCode};

use clap::{Arg, CommandFactory, FromArgMatches, ValueHint};
use spread_shared::cluster::Query;

use crate::{Args, cluster::Named, connect::Scope, output};

/// Cobra's directives, which end the list.
const OFFER_FILES: &str = ":0";
const OFFER_NO_FILES: &str = ":4";

/// The words to complete, if this program was started under the name `kubectl_complete-spread`.
pub fn requested() -> Option<Vec<String>> {
    let mut words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    (Path::new(&words.next()?).file_stem()? == "kubectl_complete-spread").then(|| words.collect())
}

pub async fn run(words: &[String]) -> anyhow::Result<ExitCode> {
    let (partial, before) =
        words.split_last().map_or(("", &[][..]), |(last, before)| (last, before));
    let mut root = Args::command();
    root.build();
    let chosen = before.iter().find_map(|word| root.find_subcommand(word));
    let command = chosen.unwrap_or(&root);
    let is_named = |flag: &&Arg| spellings(flag).any(|spelling| before.last() == Some(&spelling));
    let awaited = command.get_arguments().find(is_named);
    let awaited =
        awaited.filter(|flag| flag.get_action().takes_values() && !flag.is_require_equals_set());
    let values = |arg: &Arg| {
        arg.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect()
    };

    let offers: Vec<String> = match (awaited, chosen.map(clap::Command::get_name)) {
        (Some(flag), _) => values(flag),
        _ if partial.starts_with('-') => command.get_arguments().flat_map(spellings).collect(),
        (None, None) => root.get_subcommands().map(|command| command.get_name().into()).collect(),
        (None, Some("status" | "clean" | "pause" | "resume" | "freeze" | "thaw")) => {
            names(before, &Query::spreads("").resource).await.unwrap_or_default()
        }
        (None, Some("explain")) => {
            names(before, &Query::pods("").resource).await.unwrap_or_default()
        }
        (None, Some(_)) => command.get_positionals().flat_map(values).collect(),
    };
    let is_path = awaited.is_some_and(|flag| flag.get_value_hint() == ValueHint::AnyPath);
    let lines = offers.iter().map(String::as_str).filter(|offer| offer.starts_with(partial));
    let lines = lines.chain([if is_path { OFFER_FILES } else { OFFER_NO_FILES }]);
    output::write(&lines.flat_map(|line| [line, "\n"]).collect::<String>())?;
    Ok(ExitCode::SUCCESS)
}

fn spellings(flag: &Arg) -> impl Iterator<Item = String> {
    let long = flag.get_long().map(|long| format!("--{long}"));
    long.into_iter().chain(flag.get_short().map(|short| format!("-{short}")))
}

async fn names(
    words: &[String],
    resource: &kube::core::ApiResource,
) -> anyhow::Result<Vec<String>> {
    let program = ["kubectl-spread"].into_iter().chain(words.iter().map(String::as_str));
    let typed = Args::command().ignore_errors(true).try_get_matches_from(program)?;
    let scope = Scope::from_arg_matches(&typed)?;
    let (client, namespace) = scope.connect(false).await?;
    let objects: Vec<Named> = client.list(&Query::new(resource.clone(), &namespace)).await?;
    Ok(objects.into_iter().map(|object| object.metadata.name).collect())
}
