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
        validation as validate,
    };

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
