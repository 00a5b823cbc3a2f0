//! Telling from the controller's probes whether the API server can call the webhook.
//!
//! One probe may meet a replica that is just stopping, so it takes two failures in a row to make an
//! outage. One success ends the outage.

use std::time::{Duration, Instant};

use crate::messages::is_same_call_failure;

/// A failed probe that took this long got no answer, rather than a refused connection.
const HANG: Duration = Duration::from_secs(2);

/// What came of one probe.
pub struct Attempt {
    /// Why the API server's call to the webhook failed, if it did.
    pub failure: Option<String>,
    pub began: Instant,
    pub took: Duration,
}

/// What the probes so far add up to.
#[derive(Clone, Default)]
pub struct Probes {
    /// Why the calls fail, during an outage. Every spread's status repeats this text, so it changes
    /// only once another cause has come twice in a row.
    pub failure: Option<String>,
    /// Whether there have been enough probes to tell if there is an outage.
    pub is_conclusive: bool,
    /// The probes that have failed since the last success.
    pub(super) streak: Option<Streak>,
}

#[derive(Clone)]
pub(super) struct Streak {
    /// When the first of these probes began.
    pub since: Instant,
    /// Whether any of them got no answer.
    pub has_hung: bool,
    last_failure: String,
}

impl Probes {
    /// Takes the next probe, and returns whether an outage has begun, changed its cause or ended.
    pub fn note(&mut self, Attempt { failure, began, took }: Attempt) -> bool {
        let Some(failure) = failure else {
            self.is_conclusive = true;
            self.streak = None;
            return self.failure.take().is_some();
        };
        let has_hung = took >= HANG;
        let Some(streak) = &mut self.streak else {
            self.streak = Some(Streak { since: began, has_hung, last_failure: failure });
            return false;
        };
        let is_repeated = is_same_call_failure(&streak.last_failure, &failure);
        streak.has_hung |= has_hung;
        streak.last_failure.clone_from(&failure);
        self.is_conclusive = true;
        let has_changed = match &self.failure {
            None => true,
            Some(reported) => is_repeated && !is_same_call_failure(reported, &failure),
        };
        if has_changed {
            self.failure = Some(failure);
        }
        has_changed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{clock::Clock, testing::FakeClock};

    fn attempt(failure: Option<&str>) -> Attempt {
        let began = FakeClock::new().instant();
        Attempt { failure: failure.map(String::from), began, took: Duration::ZERO }
    }

    #[test]
    fn an_outage_takes_two_failed_probes_and_ends_with_one_answer() {
        let mut probes = Probes::default();
        let outcomes = [Some("a"), None, Some("b"), Some("c"), Some("d"), None];
        let changes = outcomes.map(|why| (probes.note(attempt(why)), probes.failure.clone()));
        let (calm, down) = ((false, None), Some("c".to_owned()));
        assert_eq!(
            changes,
            [calm.clone(), calm.clone(), calm, (true, down.clone()), (false, down), (true, None)]
        );
    }

    #[test]
    fn an_outages_words_change_with_its_cause_and_not_with_a_port() {
        let mut probes = Probes::default();
        let outcomes = ["refused :1", "refused :2", "refused :3", "no PEM", "no PEM"];
        assert_eq!(
            outcomes.map(|why| probes.note(attempt(Some(why)))),
            [false, true, false, false, true]
        );
        assert_eq!(probes.failure.unwrap(), "no PEM");
    }
}
