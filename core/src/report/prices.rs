//! What the subsets cost, relative to each other.

use std::{collections::BTreeMap, str::FromStr};

use serde::Serialize;

use super::{Amount, Figures, Fractions, Usage};
use crate::spread::Layout;

/// The price of whatever has no other.
const FULL: f64 = 1.0;

/// One subset's price, as in `spot=0.35`.
#[derive(Clone, Debug, PartialEq)]
pub struct Price {
    subset: String,
    factor: f64,
}

/// By the name of a subset, what a request costs there as a multiple of the full price.
#[derive(Clone, Debug, Default, Serialize, PartialEq)]
pub struct Prices(pub BTreeMap<String, f64>);

impl FromStr for Price {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (subset, factor) = text
            .rsplit_once('=')
            .filter(|(subset, _)| !subset.is_empty())
            .ok_or("write a subset's name and its price, as in spot=0.35")?;
        match factor.parse::<f64>() {
            Ok(factor) if factor.is_finite() && factor >= 0.0 => {
                Ok(Self { subset: subset.into(), factor })
            }
            _ => {
                Err("a price is a number of 0 or more, where 1 is the full price, as in spot=0.35")
            }
        }
    }
}

impl FromIterator<Price> for Prices {
    fn from_iter<I: IntoIterator<Item = Price>>(prices: I) -> Self {
        Self(prices.into_iter().map(|price| (price.subset, price.factor)).collect())
    }
}

impl Prices {
    fn of(&self, subset: &str) -> f64 {
        self.0.get(subset).copied().unwrap_or(FULL)
    }

    /// By subset, whether it is cheap. The interruptible subsets are. In a spread that has none, the
    /// subsets below the full price are.
    pub(super) fn cheap(&self, layout: &Layout) -> Vec<bool> {
        let subsets = layout.subsets.iter();
        if subsets.clone().any(|subset| subset.is_interruptible()) {
            subsets.map(|subset| subset.is_interruptible()).collect()
        } else {
            subsets.map(|subset| self.of(&subset.name) < FULL).collect()
        }
    }

    /// How much less the pods cost than they would at the full price. `None` without any price.
    pub fn saving(&self, figures: &Figures) -> Option<Usage<Fractions>> {
        let saving = |amount: fn(&Usage) -> Amount| {
            let mut saving = Fractions::default();
            for (name, usage) in &figures.subsets {
                let (part, discount) = (amount(usage).part_of(figures.total), FULL - self.of(name));
                saving.pods += part.pods * discount;
                saving.cpu += part.cpu * discount;
                saving.memory += part.memory * discount;
            }
            saving
        };
        (!self.0.is_empty())
            .then(|| Usage { now: saving(|one| one.now), in_shape: saving(|one| one.in_shape) })
    }
}
