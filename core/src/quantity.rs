//! Parsing Kubernetes' quantities, precisely enough to compare them and add them up. The `Quantity`
//! of k8s-openapi is only a string.

use serde_json::Value;

/// The amount in a field such as `cpu: 500m`.
pub fn of(field: &Value) -> Option<f64> {
    field.as_f64().or_else(|| parse(field.as_str()?.trim()))
}

pub fn parse(quantity: &str) -> Option<f64> {
    let is_number =
        |(i, c): &(usize, char)| matches!((i, c), (_, '0'..='9' | '.') | (0, '+' | '-'));
    let end = quantity.char_indices().find(|c| !is_number(c)).map_or(quantity.len(), |(i, _)| i);
    let (number, suffix) = quantity.split_at(end);
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    let power = |units: &[&str]| units.iter().position(|unit| *unit == suffix).map(|i| i as i32);
    let factor = match (power(&decimal), power(&binary)) {
        (Some(i), _) => 1000f64.powi(i - 3),
        (_, Some(i)) => 1024f64.powi(i + 1),
        _ => 10f64.powf(suffix.strip_prefix(['e', 'E'])?.parse::<i64>().ok()? as f64),
    };
    Some(number.parse::<f64>().ok()? * factor)
}

/// Whether both fields are quantities, and `amount` is larger than `bound` by more than a rounding
/// error.
pub fn exceeds(amount: &Value, bound: &Value) -> bool {
    of(amount).zip(of(bound)).is_some_and(|(amount, bound)| amount > bound * (1.0 + 1e-12))
}

/// The most that a pod's containers need of one resource at any time. Each init container comes with
/// whether it is a sidecar.
///
/// An init container runs beside the sidecars before it. The containers run beside all sidecars.
pub fn peak(
    init_containers: impl Iterator<Item = (f64, bool)>,
    containers: impl Iterator<Item = f64>,
) -> f64 {
    let (mut sidecars, mut peak) = (0.0, 0.0_f64);
    for (amount, is_sidecar) in init_containers {
        peak = peak.max(sidecars + amount);
        if is_sidecar {
            sidecars += amount;
        }
    }
    peak.max(containers.fold(sidecars, |sum, amount| sum + amount))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn amounts_are_compared_across_units() {
        for (larger, smaller) in [("1", "999m"), ("1Gi", "1G"), ("1e3", "999"), (".5Ki", "511")] {
            assert!(
                exceeds(&json!(larger), &json!(smaller))
                    && !exceeds(&json!(smaller), &json!(larger))
            );
        }
        assert!(!exceeds(&json!("700m"), &json!(0.7)) && !exceeds(&json!(0.7), &json!("700m")));
        assert!(!exceeds(&json!("1"), &Value::Null));
    }
}
