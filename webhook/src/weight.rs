//! How much memory a piece of JSON would take as a tree, found without building one.

use std::fmt;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// An object takes 0.7 KiB. A pod with ten containers of a hundred variables each has about 2,500.
const MOST_OBJECTS: usize = 20_000;
/// A value takes up to 0.1 KiB, beside its text.
const MOST_VALUES: usize = 150_000;

#[derive(Default)]
struct Weight {
    /// Empty objects are not counted, because they allocate nothing.
    objects: usize,
    values: usize,
}

/// Says which limit the JSON is beyond, if any. Malformed JSON is left to whoever parses it.
pub fn check(json: &RawValue) -> Result<(), String> {
    let mut weight = Weight::default();
    // An object that is not empty takes at least five bytes, so a shorter text is within both limits.
    if json.get().len() > MOST_OBJECTS * 5 {
        drop(weight.deserialize(json));
    }
    match weight {
        Weight { objects, .. } if objects > MOST_OBJECTS => {
            Err(format!("{objects} JSON objects, and the limit is {MOST_OBJECTS}"))
        }
        Weight { values, .. } if values > MOST_VALUES => {
            Err(format!("{values} JSON values, and the limit is {MOST_VALUES}"))
        }
        _ => Ok(()),
    }
}

impl<'de> DeserializeSeed<'de> for &mut Weight {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        self.values += 1;
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Weight {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let mut is_empty = true;
        while map.next_key::<IgnoredAny>()?.is_some() {
            map.next_value_seed(&mut *self)?;
            is_empty = false;
        }
        self.objects += usize::from(!is_empty);
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(&mut *self)?.is_some() {}
        Ok(())
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}
