//! A workload in two pools and several zones, for the tests of evenness.

use serde_json::{Value, from_value, json};

use super::Domains;
use crate::{
    objects::{Node, Nodes, Pod},
    placement::{Survey, TemplateFit, UnplacedPod},
    spread::{Layout, Spread},
    testing::{at, node, pod, spec, survey, term},
};

/// Subsets `a` and `b` are the pools of those names. A node's name is its pool and then its zone, as in `ax`.
pub struct Cluster {
    pub spec: Value,
    pub nodes: Vec<Node>,
    pub pods: Vec<Pod>,
}

pub fn zone_node(name: &str) -> Node {
    let (pool, zone) = name.split_at(1);
    Node { usable: true, ..node(name, json!({"pool": pool, "zone": zone}), &[]) }
}

/// A ready pod on this node, in the subset of the node's pool.
pub fn pod_on(name: &str, node: &str) -> Pod {
    let ready_since = Some(at(-100));
    Pod { uid: name.into(), node: Some(node.into()), ready_since, ..pod(name, &node[..1]) }
}

impl Cluster {
    /// `pods` has the name of each pod's node. The cap of `a` is such that the pods are in shape.
    pub fn new(nodes: &str, pods: &str) -> Self {
        let mut spec = spec(json!([
            {"name": "a", "maxReplicas": pods.matches('a').count(), "requiredNodeSelectorTerm": term("pool", "a")},
            {"name": "b", "requiredNodeSelectorTerm": term("pool", "b")},
        ]));
        spec["balanceAcross"] = json!({"topologyKey": "zone"});
        let pods = pods.split(' ').enumerate().map(|(i, node)| pod_on(&format!("p{i}"), node));
        Self { spec, nodes: nodes.split(' ').map(zone_node).collect(), pods: pods.collect() }
    }

    pub fn spread(&self) -> Spread {
        let metadata = json!({"namespace": "ns", "name": "web", "generation": 1});
        let status = json!({"observedGeneration": 1});
        from_value(json!({"metadata": metadata, "spec": self.spec, "status": status})).unwrap()
    }

    /// The template of pods that request one processor.
    pub fn template(layout: &Layout) -> TemplateFit {
        let pod = json!({"spec": {"containers": [{"resources": {"requests": {"cpu": 1}}}]}});
        TemplateFit::new(layout, &pod, UnplacedPod::new(&pod), &[])
    }

    pub fn read<T>(&self, read: impl FnOnce(&Domains<'_>, &Survey<'_>) -> T) -> T {
        let (spread, nodes) = (self.spread(), Nodes::new(&self.nodes));
        let layout = spread.in_force().unwrap();
        let domains = Domains::new(layout, &Self::template(layout), &nodes).unwrap();
        read(&domains, &survey(layout, self.pods.len() as u64, &self.pods))
    }
}
