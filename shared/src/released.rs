//! The paths and names that this crate was released with, for what is now in [`spread_core`].
//!
//! `tests/released.rs` pins them. New code imports from `spread_core`.

pub use spread_core::merge;

pub mod api {
    pub use spread_core::api::*;

    pub mod extensions {
        pub use spread_core::{
            api::GROUP, config_sync::*, drain::*, grid::*, hook::*, rebalancer::*,
        };
    }
}

pub mod objects {
    pub use spread_core::{objects::*, spread::Spread};
}

pub mod rules {
    pub use spread_core::{
        api::to_i32,
        ledger::recount,
        placement::{Placement, adopt, cost, ordinal, survey},
        spread::*,
    };

    pub mod validate {
        pub use spread_core::validation::*;
        use spread_core::{api::WorkloadSpreadSpec, objects::*, spread::Violations, validation};

        /// [`validation::Context`] with only its released fields, since callers name every one.
        #[derive(Clone, Copy, Debug, Default)]
        pub struct Context<'a> {
            pub previous_target: Option<&'a Target>,
            pub rival: Option<&'a str>,
            pub workload: Option<&'a serde_json::Value>,
            pub is_target_missing: bool,
            pub versions: Option<&'a [String]>,
            pub allow_list: Option<&'a AllowList>,
            pub nodes: Option<&'a [Node]>,
        }

        fn widen(old: Context<'_>) -> validation::Context<'_> {
            validation::Context {
                previous_target: old.previous_target,
                rival: old.rival,
                workload: old.workload,
                is_target_missing: old.is_target_missing,
                versions: old.versions,
                allow_list: old.allow_list,
                nodes: old.nodes,
                ..Default::default()
            }
        }

        pub fn check(spec: &WorkloadSpreadSpec, context: Context<'_>) -> Violations {
            validation::check(spec, widen(context))
        }

        pub fn warnings(spec: &WorkloadSpreadSpec, context: Context<'_>) -> Violations {
            validation::warnings(spec, widen(context))
        }
    }

    pub mod adaptive {
        pub use spread_core::{
            placement::openings::reopens_at,
            rescheduling::adaptive::{Rescheduling as Verdict, SubsetSnapshot as Situation, *},
        };
    }

    pub mod admit {
        pub use spread_core::{
            ledger::admit::{CHEAP_LIST as CHEAP_LOOK, PodList as Look, *},
            placement::Need,
            timers::RECORD_LIFETIME,
        };
    }

    pub mod health {
        pub use spread_core::{
            api::stored_time as stored,
            condition::{name_list as list, *},
            status::health::*,
        };
    }

    pub mod inject {
        pub use spread_core::{json::object_at, placement::inject::*};
    }

    pub mod extensions {
        pub use spread_core::{config_sync as config, drain, rebalancer::handover};

        pub mod hook {
            pub use spread_core::hook::{HookContext as About, *};
        }

        pub mod grid {
            pub use spread_core::grid::{
                UnitGoal as Fate, UnitSnapshot as Situation, unit_goals as fates, *,
            };
        }

        pub mod rebalance {
            pub use spread_core::rebalancer::restore::{SpreadSnapshot as Scene, *};
        }

        pub mod validate {
            pub use spread_core::{kinds::*, validation::extension::*};
        }
    }
}
