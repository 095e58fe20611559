//! The routes, and the checks that every request passes first.

use std::convert::Infallible;
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use axum::body::HttpBody;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::answer::Event;
use super::failure::Failure;
use super::reply::Reply;
use super::service::Service;

const MAX_BODY_MIB: usize = 8;
/// How long a client may take to send its body.
const BODY_TIME: Duration = Duration::from_secs(60);

pub struct Server {
    pub service: &'static Service,
    pub model: String,
    pub started: u64,
    pub api_key: Option<String>,
    pub origins: Vec<String>,
    /// A permit for each request that may run or wait.
    pub places: Semaphore,
}

type Shared = State<&'static Server>;

pub fn router(server: &'static Server) -> Router {
    let unknown = |status| {
        move |method: Method, uri: Uri| async move {
            let routes =
                "POST /v1/chat/completions and /v1/completions, and GET /v1/models, /health and /metrics";
            Failure::new(status, format_args!("there is no {method} {}; the routes are {routes}", uri.path()))
        }
    };
    Router::new()
        .route("/v1/chat/completions", post(|State(server), request| complete(server, request, true)))
        .route("/v1/completions", post(|State(server), request| complete(server, request, false)))
        .route(
            "/v1/models",
            get(async |State(server): Shared| Json(json!({"object": "list", "data": [model(server)]}))),
        )
        .route("/v1/models/{*name}", get(async |State(server): Shared| Json(model(server))))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .fallback(unknown(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(unknown(StatusCode::METHOD_NOT_ALLOWED))
        .layer(middleware::from_fn_with_state(server, guard))
        .with_state(server)
}

/// A browser names the page that makes a request in `Origin`. Since this server has no pages, that is always another
/// site's. Leaving out the CORS headers would only hide the answer, so the request itself is refused.
async fn guard(State(server): Shared, request: Request, next: Next) -> Response {
    let origin = request.headers().get(header::ORIGIN).cloned();
    let is_allowed =
        |origin: &HeaderValue| server.origins.iter().any(|allowed| allowed == "*" || origin == allowed);
    let mut response = match &origin {
        Some(origin) if !is_allowed(origin) => {
            let reason =
                format_args!("pages of {origin:?} may not call this server; --allow-origin allows a site");
            Failure::new(StatusCode::FORBIDDEN, reason).into_response()
        }
        Some(_) if request.method() == Method::OPTIONS => {
            let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
            let headers = [
                (header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST")),
                (header::ACCESS_CONTROL_ALLOW_HEADERS, asked.unwrap_or(HeaderValue::from_static("*"))),
            ];
            (StatusCode::NO_CONTENT, headers).into_response()
        }
        _ if request.uri().path() != "/health" && !has_key(server, &request) => {
            let reason = "the API key is wrong or missing; send it as `Authorization: Bearer KEY`";
            Failure::new(StatusCode::UNAUTHORIZED, reason).with_code("invalid_api_key").into_response()
        }
        _ => next.run(request).await,
    };
    if let Some(origin) = origin.filter(is_allowed) {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().insert(header::VARY, HeaderValue::from_static("Origin"));
    }
    if response.status().as_u16() >= 400 {
        *server.service.metrics.lock().refusals.entry(response.status().as_u16()).or_default() += 1;
    }
    response
}

fn has_key(server: &Server, request: &Request) -> bool {
    let given =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let given =
        given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, key)| key.trim());
    server
        .api_key
        .as_ref()
        .is_none_or(|key| verify_slices_are_equal(key.as_bytes(), given.as_bytes()).is_ok())
}

fn model(server: &Server) -> Value {
    let (id, created, context) = (&server.model, server.started, server.service.context);
    json!({"id": id, "object": "model", "created": created, "owned_by": "piebald", "max_model_len": context})
}

async fn health(State(server): Shared) -> Result<Json<Value>, Failure> {
    server.service.check().map(|()| Json(json!({"status": "ok"}))).map_err(Failure::unavailable)
}

async fn metrics(State(server): Shared) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], server.service.metrics.lock().text())
}

/// If the client goes away, this future or its stream is dropped, and with it the answer's events and its place.
async fn complete(server: &'static Server, request: Request, is_chat: bool) -> Result<Response, Failure> {
    let too_large =
        || Failure::new(StatusCode::PAYLOAD_TOO_LARGE, format_args!("the body is over {MAX_BODY_MIB} MiB"));
    if request.body().size_hint().lower() > (MAX_BODY_MIB as u64) << 20 {
        return Err(too_large());
    }
    let body = tokio::time::timeout(BODY_TIME, axum::body::to_bytes(request.into_body(), MAX_BODY_MIB << 20));
    let late = |_| {
        Failure::new(StatusCode::REQUEST_TIMEOUT, format_args!("the body took over {BODY_TIME:?} to come"))
    };
    let body = body.await.map_err(late)?.map_err(|_| too_large())?;
    let place = server.places.try_acquire().map_err(|_| {
        Failure::new(
            StatusCode::TOO_MANY_REQUESTS,
            "the queue is full; try again later, or raise --max-queue",
        )
    })?;

    let asked = tokio::task::spawn_blocking(move || {
        // Windows editors begin a file with a byte-order mark.
        let json = serde_json::from_slice(body.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&body));
        let json = json.map_err(|error| Failure::field("the body", format_args!("is not JSON: {error}")))?;
        server.service.ask(json, is_chat).map(|asked| (asked, place))
    });
    let failed = |error| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error);
    let ((events, manner), place) = asked.await.map_err(failed)??;
    let mut reply = Reply::new(&server.service.vocabulary, &server.model, manner);
    if !manner.is_streamed {
        return Ok(Json(reply.whole(events).await?).into_response());
    }

    let opening = stream::iter(reply.opening());
    let chunks = stream::unfold(Some((reply, events, place)), async |state| {
        let (mut reply, mut events, place) = state?;
        let event = events.next().await;
        let goes_on = matches!(event, Event::Token(..));
        Some((stream::iter(reply.chunks(event)), goes_on.then_some((reply, events, place))))
    });
    let data =
        opening.chain(chunks.flatten()).map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)));
    Ok(Sse::new(data).keep_alive(KeepAlive::default()).into_response())
}
