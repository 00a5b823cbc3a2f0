//! Every public path of the first release. The test is that this file compiles.
#![allow(dead_code, unused_imports)]

const _: () = {
    use spread_shared::api::{
        AdaptiveStrategy, Records, ScheduleStrategy, StrategyType, Subset, SubsetCondition,
        SubsetStatus, TargetFilter, TargetRef, WorkloadSpread, WorkloadSpreadSpec,
        WorkloadSpreadStatus, crd,
    };
};
const _: () = {
    use spread_shared::api::extensions::{
        ConfigSync, ConfigSyncSpec, ConfigSyncStatus, Drain, DrainCause, DrainHook, DrainPhase,
        Expect, GROUP, Handover, Hook, HookTls, OnTimeout, PodFailure, Rebalancer, RebalancerPhase,
        RebalancerSpec, RebalancerStatus, StatefulGrid, StatefulGridSpec, StatefulGridStatus, Step,
        Unit, UnitPhase, UnitStatus, WorkloadKind, WorkloadRef,
    };
};
const _: () = {
    use spread_shared::api::marks::{
        ADOPTED, CHECKED, CONFIG_PREFIX, CONFIG_SYNC, DELETION_COST, DRAIN_FINALIZER, GRID,
        HOOK_AUTH, IGNORE_PATCH_METADATA, MATCHED, MOVING, Matched, PLACEMENT, RETIRING, RETRY,
        SUBSET, SUBSET_HASH, UNIT, is_domain, is_label_key, is_label_value,
    };
};
const _: () = {
    use spread_shared::cluster::{
        Client, Cluster, Error, Event, Ledger, Served, SpreadCache, request,
    };
};
const _: () = {
    use spread_shared::manifests::{Bundle, Error, Manifest, Source, read};
};
const _: () = {
    use spread_shared::merge::{Error, apply};
};
const _: () = {
    use spread_shared::objects::{
        AllowList, Allowed, Endpoint, Id, Kind, Labels, Node, Object, Owner, Phase, Pod, Spread,
        Target, UNVERSIONED, Version, Workload,
    };
};
const _: () = {
    use spread_shared::process::{
        CommonArgs, ListenError, LogFormat, crypto, listen, registry, shutdown_signal,
    };
};
const _: () = {
    use spread_shared::rules::{
        Adaptive, Cap, Limits, Placement, Policy, Sequence, Violation, Violations, stable_hash,
        to_i32,
    };
};
const _: () = {
    use spread_shared::rules::adaptive::{Situation, Verdict, fits, judge, reopens_at};
};
const _: () = {
    use spread_shared::rules::admit::{
        Batch, CHEAP_LOOK, Create, Look, Need, RECORD_LIFETIME, record_deletion,
    };
};
const _: () = {
    use spread_shared::rules::adopt::{Orphan, patch};
};
const _: () = {
    use spread_shared::rules::cost::{
        Age, LOWEST, Members, applies_to, expendability, health, of_slot, of_surplus, of_unplaced,
        repair,
    };
};
const _: () = {
    use spread_shared::rules::extensions::config::{Config, Parameters, Push, ready};
};
const _: () = {
    use spread_shared::rules::extensions::drain::{Facts, Next, Work};
};
const _: () = {
    use spread_shared::rules::extensions::grid::{
        Blueprint, Fate, Set, Situation, fates, headless_name, references, set_name, total,
    };
};
const _: () = {
    use spread_shared::rules::extensions::handover::{Side, choose};
};
const _: () = {
    use spread_shared::rules::extensions::hook::{
        About, Flaw, Request, Variables, address, uses_peers,
    };
};
const _: () = {
    use spread_shared::rules::extensions::rebalance::{Move, Scene, backoff};
};
const _: () = {
    use spread_shared::rules::extensions::validate::{Extension, Findings, KINDS, check, parse};
};
const _: () = {
    use spread_shared::rules::health::{
        BALANCED, NODES_MATCHED, READY, Verdict, balanced, lacks_nodes, list, nodes_matched,
        stored, summarise, without_nodes,
    };
};
const _: () = {
    use spread_shared::rules::inject::{apply, check_selected, object_at};
};
const _: () = {
    use spread_shared::rules::ordinal::place;
};
const _: () = {
    use spread_shared::rules::recount::{Plan, Snapshot};
};
const _: () = {
    use spread_shared::rules::replicas_path::{read, sum};
};
const _: () = {
    use spread_shared::rules::survey::{Revision, Subject, Survey};
};
const _: () = {
    use spread_shared::rules::validate::{
        Context, check, check_label_selector, check_patches, check_pod_patch, check_quantities,
        edit_warnings, patch_warnings, pod_patch_warnings, typed, unknown_fields, warnings,
        with_text_quantities,
    };
};

/// The types that have a new name are still built and matched under the old one.
mod renamed {
    use spread_shared::{
        cluster::{Cluster, Ledger},
        objects::Pod,
        rules::{
            adaptive,
            admit::Look,
            extensions::{
                grid::{Fate, Situation},
                rebalance::Scene,
            },
        },
    };

    fn cached<C: Cluster>(cluster: C) -> C {
        let Ledger { cluster, cache: _ } = Ledger::new(cluster);
        cluster
    }

    fn is_kept(fate: Fate) -> bool {
        match fate {
            Fate::Wanted | Fate::Frozen | Fate::Vanished { since: _, until: _ } => true,
            Fate::Removed => false,
        }
    }

    fn pods<'a>(look: Look<'a>, unit: Situation<'a>, scene: Scene<'a, 'a>) -> [usize; 3] {
        let Look { pods, unseen_for: _ } = look;
        [pods.len(), unit.pods.len(), scene.pods.len()]
    }

    fn moves<'a>(
        adaptive::Verdict { moves, condition: _, until: _ }: adaptive::Verdict<'a>,
    ) -> Vec<&'a Pod> {
        moves
    }
}

#[test]
fn a_context_that_names_every_released_field_still_counts() {
    use spread_shared::{api::WorkloadSpreadSpec, rules::validate};

    let context = validate::Context {
        previous_target: None,
        rival: Some("other"),
        workload: None,
        is_target_missing: false,
        versions: None,
        allow_list: None,
        nodes: None,
    };
    let wrong = validate::check(&WorkloadSpreadSpec::default(), context).to_string();
    assert!(wrong.contains("\"other\" already has this target"), "{wrong}");
}
