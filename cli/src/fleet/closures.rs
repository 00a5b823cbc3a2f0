//! The closures by hand that outlast an apply.

use serde_json::Value;
use spread_core::json::{items, object_at};

const FIELD: &str = "closedSubsets";

/// The file of a spread or a policy, with the `closedSubsets` that an apply would leave. An apply
/// removes a field that the file lacks only if an earlier apply has set it.
pub fn with_closures(mut file: Value, stored: Option<&Value>) -> Value {
    let Some(stored) = stored else { return file };
    let (metadata, closed) = (&stored["metadata"], &stored["spec"][FIELD]);
    let last = metadata["annotations"]["kubectl.kubernetes.io/last-applied-configuration"].as_str();
    let has_applied_it = |manager: &Value| {
        manager["operation"] == "Apply"
            && manager["fieldsV1"]["f:spec"].get(format!("f:{FIELD}")).is_some()
    };
    let was_applied = last.is_some_and(|text| text.contains(&format!("{FIELD:?}")))
        || items(&metadata["managedFields"]).any(has_applied_it);
    if !(was_applied || closed.is_null()) {
        object_at(&mut file, &["spec"]).entry(FIELD).or_insert_with(|| closed.clone());
    }
    file
}
