//! What makes it cheap to have the product's own types in a model's state.
//!
//! Millions of states share a few thousand states of a worker. So each is hashed once, and each step
//! from it is taken once.

use std::{
    collections::HashMap,
    fmt::{self, Debug},
    hash::{DefaultHasher, Hash, Hasher},
    ops::Deref,
    sync::Arc,
};

use parking_lot::RwLock;

pub fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A value that is known by what `Debug` prints of it, which is every field.
#[derive(Clone)]
pub struct Hashed<T> {
    pub value: Arc<T>,
    hash: u64,
}

impl<T: Debug> Hashed<T> {
    pub fn new(value: T) -> Self {
        Self { hash: fingerprint(format!("{value:?}")), value: Arc::new(value) }
    }

    /// The same, but it leaves out the first field of each of these names.
    pub fn ignoring(fields: &[&str], value: T) -> Self {
        let mut text = format!("{value:?}");
        for field in fields {
            let (start, mut depth) = (text.find(&format!(" {field}: ")).unwrap(), 0);
            let is_end = |letter| {
                depth += i32::from(letter == '{') - i32::from(letter == '}');
                depth < 0 || (depth == 0 && letter == ',')
            };
            text.drain(start..start + text[start..].find(is_end).unwrap());
        }
        Self { hash: fingerprint(text), value: Arc::new(value) }
    }
}

impl<T> Deref for Hashed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Hash for Hashed<T> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.hash.hash(hasher);
    }
}

impl<T> PartialEq for Hashed<T> {
    fn eq(&self, other: &Self) -> bool {
        self.hash == other.hash
    }
}

impl<T> Debug for Hashed<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "#{:x}", self.hash)
    }
}

/// The results of one pure function, by its arguments.
pub struct Memo<V>(RwLock<HashMap<u64, V>>);

impl<V> Default for Memo<V> {
    fn default() -> Self {
        Self(RwLock::default())
    }
}

impl<V: Clone> Memo<V> {
    pub fn get(&self, arguments: impl Hash, compute: impl FnOnce() -> V) -> V {
        let key = fingerprint(arguments);
        let known = self.0.read().get(&key).cloned();
        known.unwrap_or_else(|| {
            let computed = compute();
            self.0.write().entry(key).or_insert(computed).clone()
        })
    }
}
