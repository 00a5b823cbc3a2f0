//! From an HTTP request to an admission, and back.

use std::{sync::Arc, time::Duration};

use axum::{
    BoxError, Router,
    body::Body,
    error_handling::HandleErrorLayer,
    extract::{RawQuery, State},
    http::{
        HeaderMap, HeaderValue, StatusCode,
        header::{CONNECTION, CONTENT_TYPE},
    },
    middleware::map_response,
    response::{IntoResponse, Response},
    routing::post,
};
use tokio::time::Instant;
use tower::{ServiceBuilder, limit::GlobalConcurrencyLimitLayer};
use tracing::Instrument;

use crate::{
    admission::Admission,
    body::Bodies,
    metrics::Metrics,
    review::{self, Request, Route},
};

const DEFAULT_TIMEOUT_SECONDS: u64 = 10;

/// While this many reviews are under way, another is turned away, and the admission policy judges its pod.
const MAX_REVIEWS: usize = 8192;

struct Shared {
    admission: Admission,
    metrics: Metrics,
    bodies: Bodies,
}

pub fn router(
    admission: Admission,
    metrics: Metrics,
    is_ready: impl Fn() -> bool + Clone + Send + Sync + 'static,
) -> Router {
    // The API server keeps its connections even to a pod that is not ready, unless they are closed.
    let close_if_unready = move |mut response: Response| {
        if !is_ready() {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        std::future::ready(response)
    };
    let paths = Route::ALL.map(Route::path).join(", ");
    let hint = format!("POST an AdmissionReview to one of: {paths}\n");
    let not_found = (StatusCode::NOT_FOUND, hint.clone());
    let not_allowed = (StatusCode::METHOD_NOT_ALLOWED, hint);
    let concurrency = GlobalConcurrencyLimitLayer::new(MAX_REVIEWS);
    let mut router = Router::new();
    for route in Route::ALL {
        let metrics = metrics.clone();
        let overloaded = move |_: BoxError| {
            metrics.rejected(route, Duration::ZERO);
            let why = format!("{MAX_REVIEWS} reviews are under way\n");
            std::future::ready((StatusCode::SERVICE_UNAVAILABLE, why))
        };
        let limit = ServiceBuilder::new()
            .layer(HandleErrorLayer::new(overloaded))
            .load_shed()
            .layer(concurrency.clone());
        let handle = move |state, query, headers, body| handle(route, state, query, headers, body);
        router = router.route(route.path(), post(handle).route_layer(limit));
    }
    router
        .fallback(|| async { not_found })
        .method_not_allowed_fallback(|| async { not_allowed })
        .layer(map_response(close_if_unready))
        .with_state(Arc::new(Shared { admission, metrics, bodies: Bodies::default() }))
}

async fn handle(
    route: Route,
    State(state): State<Arc<Shared>>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let Shared { admission, metrics, bodies } = &*state;
    let started = Instant::now();
    let reject = |status: StatusCode, message: String| {
        metrics.rejected(route, started.elapsed());
        (status, message + "\n").into_response()
    };
    let body = match bodies.read(body).await {
        Ok(body) => body,
        Err((status, message)) => return reject(status, message),
    };
    if !is_json(&headers) {
        let why = "send Content-Type: application/json".into();
        return reject(StatusCode::UNSUPPORTED_MEDIA_TYPE, why);
    }
    let request = match Request::parse(&body.bytes) {
        Ok(request) => request,
        Err(message) => return reject(StatusCode::BAD_REQUEST, message),
    };

    let outcome = if let Some(outcome) = request.answer_probe() {
        outcome
    } else {
        let Request { uid, namespace, .. } = &request;
        let span = tracing::info_span!("review", path = route.path(), namespace, uid);
        let deadline = started + time_to_answer(query.as_deref());
        let outcome = admission.review(route, &request, deadline).instrument(span).await;
        metrics.answered(route, &outcome, started.elapsed());
        outcome
    };
    ([(CONTENT_TYPE, "application/json")], review::answer(&request, &outcome).to_string())
        .into_response()
}

fn is_json(headers: &HeaderMap) -> bool {
    let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let media_type = content_type.and_then(|value| value.split(';').next());
    media_type.is_some_and(|name| name.trim().eq_ignore_ascii_case("application/json"))
}

/// How long we may take. The API server sends the time that it has left, rounded up to a whole second.
///
/// This is no tower timeout, because a review that runs out of time still gets an answer of its own:
/// a spread's pod is refused, and anything else is admitted.
fn time_to_answer(query: Option<&str>) -> Duration {
    let mut parameters = query.into_iter().flat_map(|query| query.split('&'));
    let seconds =
        parameters.find_map(|pair| pair.strip_prefix("timeout=")?.strip_suffix('s')?.parse().ok());
    let timeout = Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).clamp(1, 30));
    timeout.saturating_sub(Duration::from_millis(1500)).max(timeout / 3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_to_answer_leaves_a_margin_for_rounding() {
        let millis = |query| time_to_answer(query).as_millis();
        assert_eq!([None, Some("timeout=junk"), Some("a=b&timeout=10s")].map(millis), [8500; 3]);
        assert_eq!(millis(Some("timeout=1s")), 333);
        assert_eq!(millis(Some("timeout=18446744073709551615s")), 28_500);
    }
}
