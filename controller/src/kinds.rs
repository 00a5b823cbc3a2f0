//! Starting the reconcilers of every kind that is served. Only this file knows them all.

use std::sync::Arc;

use clap::ValueEnum;
use prometheus_client::registry::Registry;
use tokio::task::JoinSet;

use crate::{
    config_sync::ConfigSyncer,
    context::Context,
    extension::serve,
    fleet::PolicyReporter,
    gauges::PolicyGauges,
    grid::GridOperator,
    namespaces::Namespaces,
    rebalancer::{self, FirstPodsMover, Leftovers, Mover},
    settings::Feature,
    spread::{self, Abandoned, Followers, OwnCosts, SharedLessons, Spreads},
};

/// Also registers their gauges. The reconcilers stop when the result is dropped.
pub fn start(context: &Arc<Context>, registry: &mut Registry) -> JoinSet<()> {
    let (Context { queues, settings, .. }, mut tasks) = (&**context, JoinSet::new());
    let moves = Arc::new(rebalancer::Shared::new(settings.max_moves, &queues.rebalancers));
    let rebalancers = Arc::default();
    let first_pods = FirstPodsMover::new(context.clone(), Arc::clone(&rebalancers), &moves);
    tasks.spawn(queues.first_pods.serve(first_pods));
    tasks.spawn(queues.spreads.serve(Spreads(context.clone())));
    tasks.spawn(queues.namespaces.serve(Namespaces(context.clone())));
    tasks.spawn(queues.abandoned.serve(Abandoned(context.clone())));
    tasks.spawn(queues.lessons.serve(SharedLessons(context.clone())));
    tasks.spawn(queues.own_costs.serve(OwnCosts(context.clone())));
    tasks.spawn(queues.followers.serve(Followers(context.clone())));
    tasks.spawn(queues.leftovers.serve(Leftovers(context.clone(), moves.clone())));

    if !settings.enable.is_empty() {
        context.metrics.register_extensions(registry);
    }
    let mut gauges = spread::gauges(context.clone());
    for feature in Feature::value_variants().iter().filter(|one| settings.serves(**one)) {
        let (context, tasks) = (context.clone(), &mut tasks);
        gauges.other_kinds.push(match feature {
            Feature::Rebalancer => {
                serve::<Mover>(context, rebalancers.clone(), moves.clone(), registry, tasks)
            }
            Feature::StatefulGrid => {
                serve::<GridOperator>(context, Arc::default(), Arc::default(), registry, tasks)
            }
            Feature::ConfigSync => {
                serve::<ConfigSyncer>(context, Arc::default(), Arc::default(), registry, tasks)
            }
            Feature::SpreadPolicy => {
                serve::<PolicyReporter>(context, Arc::default(), Arc::default(), registry, tasks)
            }
        });
    }
    registry.register_collector(Box::new(gauges));
    registry.register_collector(Box::new(PolicyGauges(context.clone())));
    tasks
}
