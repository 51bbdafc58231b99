//! Decides how long to wait before a request is retried.

use std::time::{Duration, SystemTime};

use reqwest::header::HeaderMap;

use crate::random::Seed;

/// A server that asks for a longer wait is not waited for.
pub const MAX_RETRY_DELAY: Duration = Duration::from_secs(600);
/// The user is told of a wait that a server asks for, from this length on.
const MIN_ANNOUNCED_DELAY: Duration = Duration::from_secs(1);

/// Tells the user that a server has asked for `delay`, unless that is brief.
pub fn announce_wait(delay: Duration, reason: &str, tell: &dyn Fn(&str)) {
    if delay >= MIN_ANNOUNCED_DELAY {
        let delay = humantime::format_duration(Duration::from_secs(delay.as_secs()));
        tell(&format!("waiting {delay}, as the server asks ({reason})"));
    }
}

/// Returns the time until a rate limit is reset, from a header such as `RateLimit: "api";r=0;t=55`.
pub fn rate_limit_reset(headers: &HeaderMap) -> Option<Duration> {
    let mut parameters = headers.get("ratelimit")?.to_str().ok()?.split([';', ',']);
    let seconds =
        parameters.find_map(|parameter| parameter.trim().strip_prefix("t=")?.parse().ok());
    seconds.map(Duration::from_secs)
}

/// Returns the delay that the server asks for, in milliseconds, in seconds or as a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    let duration = |name: &str, seconds_per_unit: f64| {
        let units: f64 = header(name)?.parse().ok()?;
        Duration::try_from_secs_f64(units * seconds_per_unit).ok()
    };
    duration("retry-after-ms", 1e-3).or(duration("retry-after", 1.0)).or_else(|| {
        let date = httpdate::parse_http_date(header("retry-after")?).ok()?;
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    })
}

/// Returns a delay that starts at half a second and doubles with each retry, up to eight seconds.
///
/// Up to a quarter is taken off, depending on `body`, so that requests do not all retry at once.
pub fn backoff(retries: u32, body: &str) -> Duration {
    let jitter = Seed::new(retries.into()).derive(body).to_u64() as f64 / u64::MAX as f64;
    Duration::from_millis(500 << retries.min(4)).mul_f64(1.0 - jitter / 4.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_is_what_the_server_asks_for_or_else_doubles() {
        let wait = |headers: &[(&str, &str)]| {
            let parsed =
                headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
            retry_after(&parsed.collect()).map(|wait| wait.as_millis())
        };
        assert_eq!(wait(&[("retry-after", "2"), ("retry-after-ms", "250")]), Some(250));
        assert_eq!(wait(&[("retry-after", "1.5")]), Some(1500));
        assert_eq!(wait(&[("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT")]), Some(0));
        assert!(wait(&[("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT")]) > Some(1 << 30));
        assert_eq!([wait(&[("retry-after", "-1")]), wait(&[("retry-after", "soon")])], [None; 2]);
        for (retries, max_millis) in [(0, 500), (1, 1000), (4, 8000), (99, 8000)] {
            let millis = backoff(retries, "{}").as_millis();
            assert!((max_millis * 3 / 4..=max_millis).contains(&millis));
        }
    }
}
