//! Keeping one lasting failure from flooding the log.

use std::{
    collections::HashMap,
    fmt::{self, Write},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tracing::{Event, Level, Subscriber, callsite, field::Field};
use tracing_subscriber::{Layer, layer::Context};

/// A warning is logged at most this many times in a [`WINDOW`] for each cause, however many objects
/// it is about.
const TIMES: u32 = 2;
const WINDOW: Duration = Duration::from_secs(30);
/// The log fields that contain a warning's cause.
const CAUSES: [&str; 3] = ["error", "reason", "why"];

#[derive(Default)]
pub struct Repeats(Mutex<Window>);

#[derive(Default)]
struct Window {
    opened: Option<Instant>,
    counts: HashMap<(callsite::Identifier, String), u32>,
}

impl<S: Subscriber> Layer<S> for Repeats {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        if *event.metadata().level() != Level::WARN {
            return true;
        }
        let mut cause = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            if CAUSES.contains(&field.name()) {
                let _ = write!(cause, "{value:?}");
            }
        });
        let mut window = self.0.lock();
        if window.opened.is_none_or(|opened| opened.elapsed() >= WINDOW) {
            *window = Window { opened: Some(Instant::now()), counts: HashMap::new() };
        }
        let count = window.counts.entry((event.metadata().callsite(), cause)).or_default();
        *count += 1;
        *count <= TIMES
    }
}
