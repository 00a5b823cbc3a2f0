//! The report for people.

use std::{collections::BTreeMap, fmt, iter};

use spread_core::report::{Amount, Figures, Fractions, Hindrance, Usage};

use super::summary::{HeldBack, Report, Summary};
use crate::output;

type Row = Vec<String>;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = &self.all;
        if all.figures.workloads == 0 {
            return writeln!(
                f,
                "No workload here has a spread or is selected by a policy. -A looks in every namespace."
            );
        }
        writeln!(
            f,
            "{} workload(s) with {} pod(s), which request {} CPU and {} of memory. A → B means now → in shape.",
            all.figures.workloads,
            all.figures.total.pods,
            cores(all.figures.total),
            memory(all.figures.total)
        )?;
        table(f, &["SUBSET", "PODS", "CPU", "MEMORY"], all.subset_rows())?;
        table(f, &["", "PODS", "CPU", "MEMORY"], all.fraction_rows())?;
        if all.saving.is_none() {
            writeln!(f, "For the saving, add a relative price such as --price spot=0.35.")?;
        }
        let header = ["HELD BACK BY", "PODS", "CPU", "MEMORY", "LARGEST WORKLOADS"];
        table(f, &header, all.held_back.iter().map(HeldBack::row).collect())?;
        let meanings = all.held_back.iter().map(|one| row([&one.reason, &meaning(one.reason)]));
        table(f, &[], meanings.collect())?;
        self.namespaces.iter().try_for_each(|namespaces| by_namespace(f, namespaces))
    }
}

fn by_namespace(f: &mut fmt::Formatter<'_>, namespaces: &BTreeMap<String, Summary>) -> fmt::Result {
    let subsets = namespaces.iter().flat_map(|(name, summary)| {
        summary.subset_rows().into_iter().map(move |cells| [vec![name.clone()], cells].concat())
    });
    table(f, &["NAMESPACE", "SUBSET", "PODS", "CPU", "MEMORY"], subsets.collect())?;
    let teams = namespaces.iter().map(|(name, summary)| {
        let of_cpu = |fractions| change(fractions, |one: Fractions| percent(one.cpu));
        let saving = summary.saving.map_or("-".into(), of_cpu);
        let largest = summary.held_back.first().map_or("-".into(), |one| one.reason.to_string());
        row([name, &summary.figures.workloads, &of_cpu(summary.cheap_share()), &saving, &largest])
    });
    let header = ["NAMESPACE", "WORKLOADS", "CHEAP CPU", "CPU SAVING", "HELD BACK MOST BY"];
    table(f, &header, teams.collect())
}

impl Summary {
    fn cheap_share(&self) -> Usage<Fractions> {
        self.figures.cheap.map(|amount| amount.part_of(self.figures.total))
    }

    fn subset_rows(&self) -> Vec<Row> {
        let others = [
            (Figures::ELSEWHERE, self.figures.elsewhere),
            (Figures::PENDING, self.figures.pending),
        ];
        let others = others.into_iter().filter(|(_, usage)| *usage != Usage::default());
        let all =
            self.figures.subsets.iter().map(|(name, usage)| (name.as_str(), *usage)).chain(others);
        let pods = |amount: Amount| amount.pods.to_string();
        let cells = |(name, usage): (&str, Usage)| {
            row([&name, &change(usage, pods), &change(usage, cores), &change(usage, memory)])
        };
        all.map(cells).collect()
    }

    fn fraction_rows(&self) -> Vec<Row> {
        let saving = self.saving.map(|saving| ("Saving", saving));
        let cells = |(name, usage): (&str, Usage<Fractions>)| {
            let cell = |part: fn(Fractions) -> f64| change(usage.map(part), percent);
            row([&name, &cell(|one| one.pods), &cell(|one| one.cpu), &cell(|one| one.memory)])
        };
        iter::once(("In cheap subsets", self.cheap_share())).chain(saving).map(cells).collect()
    }
}

impl HeldBack {
    fn row(&self) -> Row {
        let names = self.largest.iter().map(|part| {
            let name = part.target.split_once(' ').map_or(&*part.target, |(_, name)| name);
            format!("{}/{name}", part.namespace)
        });
        let mut names = Vec::from_iter(names).join(", ");
        if self.workloads > self.largest.len() {
            names += &format!(" and {} more", self.workloads - self.largest.len());
        }
        row([&self.reason, &self.amount.pods, &cores(self.amount), &memory(self.amount), &names])
    }
}

fn meaning(reason: Hindrance) -> &'static str {
    match reason {
        Hindrance::OptedOut => "The workload or its namespace has workloadspread.io/policy: none",
        Hindrance::Skipped => "The policy skips the workload; explain or diff says why",
        Hindrance::NoCheapSubset => {
            "No subset of the spread is interruptible, or has a --price below 1"
        }
        Hindrance::Uninterruptible => "The pods must not be interrupted; explain says why",
        Hindrance::Floor => "minReplicas keeps more pods out than maxReplicas alone would",
        Hindrance::Share => "maxReplicas gives the pods to another subset",
        Hindrance::Pending => "The pods have no node yet",
        Hindrance::Fallback => "The pods' cheap subset is closed; status says since when",
        Hindrance::NotMoved => "A restart or a rebalance would move the pods",
    }
}

/// Prints an empty line and a table, unless there are no rows.
fn table(f: &mut fmt::Formatter<'_>, header: &[&str], mut rows: Vec<Row>) -> fmt::Result {
    if rows.is_empty() {
        return Ok(());
    }
    if !header.is_empty() {
        rows.insert(0, header.iter().map(ToString::to_string).collect());
    }
    writeln!(f)?;
    output::table(f, "", &rows)
}

fn row<const N: usize>(cells: [&dyn fmt::Display; N]) -> Row {
    cells.iter().map(ToString::to_string).collect()
}

fn change<T>(usage: Usage<T>, show: impl Fn(T) -> String) -> String {
    format!("{} → {}", show(usage.now), show(usage.in_shape))
}

fn percent(fraction: f64) -> String {
    format!("{:.0}%", fraction * 100.0)
}

fn cores(amount: Amount) -> String {
    (amount.cpu_millis as f64 / 1000.0).to_string()
}

fn memory(amount: Amount) -> String {
    match amount.memory_bytes as f64 / f64::from(1 << 20) {
        mebibytes @ ..1024.0 => format!("{mebibytes:.0}Mi"),
        mebibytes => format!("{:.1}Gi", mebibytes / 1024.0),
    }
}
