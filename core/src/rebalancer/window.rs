//! The times at which moves may start.

use cronexpr::Crontab;
use jiff::{SignedDuration, Timestamp, tz::TimeZone};

use super::Window;
use crate::spread::Violations;

const SHORTEST: SignedDuration = SignedDuration::from_mins(1);
const LONGEST: SignedDuration = SignedDuration::from_hours(24 * 31);

impl Window {
    /// The times at which the window opens, and how long it stays open. An error names the field.
    fn parse(&self) -> Result<(Crontab, SignedDuration), (&'static str, String)> {
        let zone = self.time_zone.as_deref().unwrap_or("UTC");
        let unknown = |_| {
            (
                "timeZone",
                format!("{zone:?} is no time zone; use an IANA name, such as Europe/Berlin"),
            )
        };
        TimeZone::get(zone).map_err(unknown)?;
        let schedule = match self.schedule.trim() {
            "@hourly" => "0 * * * *",
            "@daily" | "@midnight" => "0 0 * * *",
            "@weekly" => "0 0 * * 0",
            "@monthly" => "0 0 1 * *",
            fields if fields.split_whitespace().count() == 5 => fields,
            other => {
                let fix =
                    "minute, hour, day of month, month and day of week, as in \"0 22 * * 1-5\"";
                return Err(("schedule", format!("{other:?} must have five fields: {fix}")));
            }
        };
        let openings = cronexpr::parse_crontab(&format!(
            "{} {zone}",
            schedule.to_uppercase().replace('?', "*")
        ));
        let openings = openings.map_err(|why| ("schedule", why.to_string().replace('\n', " ")))?;
        let duration =
            self.duration.trim().parse().ok().filter(|one| (SHORTEST..=LONGEST).contains(one));
        let fix =
            || format!("{:?} must be from 1m to 744h, written as 90m or 4h30m", self.duration);
        Ok((openings, duration.ok_or_else(|| ("duration", fix()))?))
    }

    pub(super) fn check(&self, field: &str, wrong: &mut Violations) {
        match self.parse() {
            Err((name, why)) => wrong.add(format!("{field}.{name}"), why),
            // The search covers four years. Any four will do, as long as they include a 29th of
            // February.
            Ok((openings, _)) if openings.find_next(Timestamp::UNIX_EPOCH).is_err() => {
                wrong.add(format!("{field}.schedule"), "never comes; check its day and month")
            }
            Ok(_) => {}
        }
    }
}

/// When the next window opens. `None` if a window is open now, or if there are no windows.
pub(crate) fn next_opening(windows: &[Window], now: Timestamp) -> Option<Timestamp> {
    let opening = |window: &Window| {
        let (openings, duration) = window.parse().ok()?;
        Some(openings.find_next(now.checked_sub(duration).ok()?).ok()?.timestamp())
    };
    windows
        .iter()
        .map(|window| opening(window).unwrap_or(Timestamp::MAX))
        .min()
        .filter(|at| now < *at)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(schedule: &str, duration: &str, zone: Option<&str>) -> Window {
        Window {
            schedule: schedule.into(),
            duration: duration.into(),
            time_zone: zone.map(Into::into),
        }
    }

    #[test]
    fn a_window_is_open_from_its_start_until_just_before_its_end_in_its_own_zone() {
        let nights = [
            window("0 22 * * mon-fri", "4h", Some("Europe/Berlin")),
            window("@weekly", "30m", None),
        ];
        for (now, opens) in [
            ("2026-07-01T19:59:59Z", Some("2026-07-01T20:00:00Z")),
            ("2026-07-01T20:00:00Z", None),
            ("2026-07-01T23:59:59Z", None),
            ("2026-07-02T00:00:00Z", Some("2026-07-02T20:00:00Z")),
            ("2026-12-01T20:30:00Z", Some("2026-12-01T21:00:00Z")),
            // Friday's lasts into Saturday, and the next is the other one.
            ("2026-12-05T00:30:00Z", None),
            ("2026-12-05T01:00:00Z", Some("2026-12-06T00:00:00Z")),
        ] {
            let found = next_opening(&nights, now.parse().unwrap());
            assert_eq!(found.map(|at| at.to_string()).as_deref(), opens, "{now}");
        }
        assert_eq!(next_opening(&[], Timestamp::UNIX_EPOCH), None);
    }

    #[test]
    fn a_mistake_names_its_field() {
        for (window, expected) in [
            (
                window("0 0 22 * * *", "1h", None),
                "w.schedule: \"0 0 22 * * *\" must have five fields",
            ),
            (window("0 25 * * *", "1h", None), "w.schedule"),
            (window("0 0 30 2 *", "1h", None), "w.schedule: never comes"),
            (window("0 0 * * *", "4", None), "w.duration: \"4\" must be from 1m"),
            (window("0 0 * * *", "-1h", None), "w.duration"),
            (window("0 0 * * *", "1h", Some("Berlin")), "w.timeZone: \"Berlin\" is no time zone"),
        ] {
            let mut wrong = Violations::default();
            window.check("w", &mut wrong);
            assert!(wrong.to_string().starts_with(expected), "{wrong}");
        }
    }
}
