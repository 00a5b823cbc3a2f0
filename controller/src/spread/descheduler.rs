//! Reading the descheduler's events, when an evicted pod has come back to its node.

use k8s_openapi::api::core::v1::Event;
use spread_core::{
    clock::{Alarm, Clock},
    placement::TargetView,
    status::descheduler::{Evictions, PLUGIN},
};
use spread_shared::cluster::Query;

use super::scope::Scope;

pub async fn evicts_in_vain(
    scope: &Scope<'_>,
    view: &TargetView,
    evictions: &mut Evictions,
) -> bool {
    let (cluster, id) = (scope.context.cluster(), &scope.spread.id);
    evictions.note(scope.context.evicted.lock().remove(id).unwrap_or_default());
    let alarm = Alarm::at(cluster.now());
    let undone = evictions.take_undone(view, &alarm);
    if !undone.is_empty() {
        let query = Query::all::<Event>(&id.namespace).with_fields(format!("reason={PLUGIN}"));
        match cluster.list(&query).await {
            Ok(events) => {
                let warning = evictions.note_events(&undone, &events, alarm.now);
                warning.into_iter().for_each(|event| scope.publish(event));
            }
            Err(error) => {
                tracing::warn!(spread = %id, %error, "cannot read the descheduler's events")
            }
        }
    }
    let are_futile = evictions.are_futile(&alarm);
    scope.requeue_by(alarm.now, alarm.next());
    are_futile
}
