//! Merging lists, and the order of the result.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::{
    DIRECTIVE, Error, Problem, merge_object,
    schema::{Schema, Strategy},
    without_directives,
};

/// The identities of a list's items.
type Order = Vec<Value>;

/// Where each identity first occurs.
fn positions(order: &[Value]) -> HashMap<&Value, usize> {
    order.iter().enumerate().rev().map(|(i, identity)| (identity, i)).collect()
}

impl Strategy {
    /// The value by which an item of the patch is matched with an item of the live list.
    fn identity(self, item: &Value) -> &Value {
        if let Self::Keyed(key) = self { &item[key] } else { item }
    }

    fn order<'a>(self, items: impl IntoIterator<Item = &'a Value>) -> Order {
        items.into_iter().map(|item| self.identity(item).clone()).collect()
    }

    fn require_keys<'a>(self, items: impl IntoIterator<Item = &'a Value>) -> Result<(), Error> {
        match self {
            Self::Keyed(key) if items.into_iter().any(|item| item.get(key).is_none()) => {
                Err(Problem::NoMergeKey(key).into())
            }
            _ => Ok(()),
        }
    }
}

pub fn merge(
    live: &mut Vec<Value>,
    patch: &[Value],
    strategy: Strategy,
    schema: Schema,
) -> Result<(), Error> {
    *live = Merged::new(std::mem::take(live), patch, strategy, schema)?.in_patch_order(strategy);
    Ok(())
}

/// Merges under a `$setElementOrder` directive. Either list may be absent.
pub(crate) fn merge_in_order(
    live: Option<&[Value]>,
    patch: Option<&[Value]>,
    order: &[Value],
    strategy: Strategy,
    schema: Schema,
) -> Result<Vec<Value>, Error> {
    strategy.require_keys(order)?;
    let mut ordered = order.iter().map(|item| strategy.identity(item));
    let is_in_order = |item: &Value| match item.get(DIRECTIVE) {
        // Kubernetes always skips an item with `$patch: delete`. It skips an item with any other
        // directive only while the order has items left.
        Some(directive) => directive == "delete" || ordered.len() > 0,
        None => ordered.any(|next| next == strategy.identity(item)),
    };
    if !order.is_empty() && !patch.into_iter().flatten().all(is_in_order) {
        return Err(Problem::OrderMismatch.into());
    }
    let (items, live_order) = match (live, patch) {
        (Some(live), Some(patch)) => {
            let merged = Merged::new(live.to_vec(), patch, strategy, schema)?;
            let live_order = merged.order_after_deletions(live, strategy);
            (merged.in_patch_order(strategy), live_order)
        }
        (Some(live), None) => (live.to_vec(), strategy.order(live)),
        (None, patch) => {
            (patch.into_iter().flatten().filter_map(without_directives).collect(), Vec::new())
        }
    };
    strategy.require_keys(&items)?;
    Ok(arrange(items, &strategy.order(order), &live_order, strategy))
}

/// The items of a merged list, before they are put in order.
struct Merged {
    /// The live items that remain, then the new ones.
    items: Vec<Value>,
    /// How many of `items` come from the live list.
    remaining: usize,
    /// The identities of the patch's items, without its directives.
    named: Order,
    /// If a directive replaced the list, the identities of the live items that were left after the
    /// deletions.
    replaced: Option<Order>,
}

impl Merged {
    fn new(
        mut items: Vec<Value>,
        patch: &[Value],
        strategy: Strategy,
        schema: Schema,
    ) -> Result<Self, Error> {
        let (mut named, mut deleted) = (Vec::new(), HashSet::new());
        let mut replace = strategy == Strategy::Replace;
        for item in patch {
            let directive =
                if let Strategy::Keyed(_) = strategy { item.get(DIRECTIVE) } else { None };
            match directive {
                None => named.push(item),
                Some(directive) if directive == "replace" => replace = true,
                Some(directive) if directive == "delete" => {
                    strategy.require_keys([item])?;
                    deleted.insert(strategy.identity(item));
                }
                Some(directive) => return Err(Problem::UnknownDirective(directive.clone()).into()),
            }
        }
        strategy.require_keys(named.iter().copied())?;
        items.retain(|live| !deleted.contains(strategy.identity(live)));
        let live = strategy.order(&items);
        if replace {
            let (remaining, items) = (named.len(), named.into_iter().cloned().collect());
            return Ok(Self { remaining, items, named: Order::new(), replaced: Some(live) });
        }

        let mut positions = positions(&live);
        for &item in &named {
            let position = *positions.entry(strategy.identity(item)).or_insert(items.len());
            match (items.get_mut(position), item) {
                (Some(Value::Object(live)), Value::Object(item)) => {
                    merge_object(live, item, schema)?
                }
                (Some(_), _) => {}
                (None, _) => items.push(item.clone()),
            }
        }
        Ok(Self { items, remaining: live.len(), named: strategy.order(named), replaced: None })
    }

    /// The order that Kubernetes treats as the live order under `$setElementOrder`. Kubernetes
    /// merges in place, so a new item that takes the position of a deleted item counts as having
    /// been in the live list.
    fn order_after_deletions(&self, live: &[Value], strategy: Strategy) -> Order {
        let mut order = self.replaced.clone().unwrap_or_else(|| strategy.order(&self.items));
        order.truncate(live.len());
        if order.len() < live.len() {
            order.extend(strategy.order(live.last()));
        }
        order
    }

    fn in_patch_order(self, strategy: Strategy) -> Vec<Value> {
        if strategy == Strategy::Replace {
            return self.items;
        }
        let live_order = strategy.order(&self.items[..self.remaining]);
        arrange(self.items, &self.named, &live_order, strategy)
    }
}

/// Sorts the items that `order` names into that order, and keeps the other items in their present
/// order. An item that `order` does not name goes before the next named item only if it came before
/// that item in the live list. New items therefore come first.
fn arrange(items: Vec<Value>, order: &Order, live: &Order, strategy: Strategy) -> Vec<Value> {
    let (order, live) = (positions(order), positions(live));
    let in_order = |item: &Value| order.get(strategy.identity(item)).copied();
    let in_live = |item: &Value| live.get(strategy.identity(item)).copied();
    let (mut named, mut unnamed): (Vec<_>, Vec<_>) =
        items.into_iter().partition(|item| in_order(item).is_some());
    named.sort_by_cached_key(in_order);
    unnamed.sort_by_cached_key(in_live);

    let mut arranged = Vec::with_capacity(named.len() + unnamed.len());
    let mut unnamed = unnamed.into_iter().peekable();
    for item in named {
        let place = in_live(&item);
        let precedes = |other: &Value| in_live(other).zip(place).is_some_and(|(a, b)| a < b);
        arranged.extend(std::iter::from_fn(|| unnamed.next_if(precedes)));
        arranged.push(item);
    }
    arranged.extend(unnamed);
    arranged
}
