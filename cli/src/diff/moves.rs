//! The pods that a Rebalancer would move, once the files are applied.

use std::collections::HashMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use spread_core::{
    condition::name_list,
    fleet::{Fleet, RebalancerChange, Ruling, rebalancer_changes},
    objects::{Node, Nodes},
    placement::{Survey, TargetView, TemplateFit, UnplacedPod},
    rebalancer::{
        Mandate, Mobility, RebalancerReason, RebalancerSpec, SpreadSnapshot, Terms, Zones,
    },
    spread::Spread,
};
use spread_shared::manifests::Bundle;

/// A Rebalancer that is not paused.
pub struct Mover {
    spec: RebalancerSpec,
    /// Whether a policy keeps it.
    is_generated: bool,
}

/// The Rebalancers of a namespace, by the name of their spread.
pub type Movers = HashMap<String, Mover>;

/// A workload whose pods have been adopted by its future spread.
pub struct Adopted<'a> {
    pub spread: &'a Spread,
    pub view: &'a TargetView,
    pub survey: &'a Survey<'a>,
    pub template: &'a Value,
    pub nodes: &'a [Node],
}

#[derive(Default, Serialize)]
pub struct Rebalance {
    pub moves: Vec<Move>,
    /// Why no pod would move at present, although some are out of place.
    obstacle: Option<String>,
}

#[derive(Serialize)]
pub struct Move {
    pod: String,
    from: Option<String>,
    to: String,
}

impl Mover {
    /// The Rebalancers in the files.
    pub fn in_files(files: &Bundle, namespace: &str) -> Movers {
        let given = files.extensions.iter();
        let given = given
            .filter(|(id, one)| id.namespace == namespace && one.text("/kind") == "Rebalancer");
        given.filter_map(|(_, one)| Self::new(&one.object, false)).collect()
    }

    /// The Rebalancers that the policies keep under these rulings.
    pub fn generated(fleet: &Fleet, namespace: &str, rulings: &[Ruling<'_>]) -> Movers {
        let created = |change| match change {
            RebalancerChange::Create { manifest, .. } => Self::new(&manifest, true),
            _ => None,
        };
        rebalancer_changes(fleet, namespace, rulings, &[]).into_iter().filter_map(created).collect()
    }

    fn new(manifest: &Value, is_generated: bool) -> Option<(String, Self)> {
        let spec =
            RebalancerSpec::deserialize(&manifest["spec"]).ok().filter(|spec| !spec.paused)?;
        Some((spec.workload_spread.clone()?, Self { spec, is_generated }))
    }

    /// Asks the Rebalancer's own rule for all of its moves at once, as if each subset had a node.
    pub fn rebalance(&self, adopted: Adopted<'_>) -> Option<Rebalance> {
        let Adopted { spread, view, survey, template, nodes } = adopted;
        let (layout, mut counted) = (spread.in_force()?, spread.clone());
        counted.status.observed_generation = Some(spread.generation);
        let (pods, nodes) = (&Vec::from_iter(view.pods()), Nodes::new(nodes));
        let template = TemplateFit::new(layout, template, UnplacedPod::new(template), &[]);
        let snapshot = SpreadSnapshot {
            spread: &counted,
            layout,
            target: view.target.as_deref()?,
            survey,
            pods,
            has_node: &vec![true; layout.subsets.len()],
            zones: &Zones::new(layout, &template, &nodes, pods),
            domains: None,
        };
        let mandate = if self.is_generated { Mandate::Policy } else { Mandate::Own };
        let mobility = Mobility::new(&self.spec, mandate, &snapshot, Timestamp::now());
        let terms = Terms { is_surge: self.spec.surges(), mobility, ..Terms::default() };
        let name = |subset: usize| layout.subsets[subset].name.clone();
        Some(match snapshot.choose(terms, usize::MAX) {
            Ok(moves) => {
                let moves = moves.into_iter().map(|one| Move {
                    pod: one.pod.id.name.clone(),
                    from: one.from.map(name),
                    to: name(one.to),
                });
                Rebalance { moves: moves.collect(), obstacle: None }
            }
            Err(why) if why.reason == RebalancerReason::InShape => Rebalance::default(),
            Err(why) => Rebalance { moves: Vec::new(), obstacle: Some(why.message) },
        })
    }
}

impl Rebalance {
    /// A sentence for each subset that pods move to, or one for the obstacle.
    pub fn notes(&self) -> Vec<String> {
        let mut moves = Vec::from_iter(&self.moves);
        moves.sort_by_key(|one| &one.to);
        let moves = moves.chunk_by(|a, b| a.to == b.to).map(|alike| {
            let names = name_list(alike.iter().map(|one| &*one.pod));
            format!("A rebalance would move {} pod(s) to {}: {names}", alike.len(), alike[0].to)
        });
        let obstacle =
            self.obstacle.iter().map(|why| format!("A rebalance would move no pod. {why}"));
        moves.chain(obstacle).collect()
    }
}
