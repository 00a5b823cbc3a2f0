//! Kruise's paths to a replica count, such as `spec.pools.1.size`.

use serde_json::Value;

/// The count that a path leads to. Numbers index lists, and the empty path gives 0.
pub fn read(workload: &Value, path: &str) -> Result<u64, String> {
    if path.is_empty() {
        return Ok(0);
    }
    let found = path.split('.').try_fold(workload, |value, name| {
        let next = value.get(name).or_else(|| value.get(name.parse::<usize>().ok()?));
        next.ok_or_else(|| format!("the target has no {name:?} on the path {path:?}"))
    })?;
    found.as_u64().ok_or_else(|| format!("the path {path:?} does not lead to a count"))
}

/// The counts of several paths together.
pub fn sum(workload: &Value, paths: &[String]) -> Result<u64, String> {
    paths.iter().try_fold(0, |sum: u64, path| Ok(sum.saturating_add(read(workload, path)?)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_path_leads_to_a_count_or_says_where_it_ends() {
        let workload = json!({"spec": {"pools": [{"size": 1}, {"size": 7}], "name": "x"}});
        assert_eq!([read(&workload, "spec.pools.1.size"), read(&workload, "")], [Ok(7), Ok(0)]);
        assert!(read(&workload, "spec.pools.2.size").unwrap_err().contains("no \"2\""));
        assert!(read(&workload, "spec.name").unwrap_err().contains("does not lead to a count"));
    }
}
