//! From a step to the request that it sends.

use http::{HeaderMap, HeaderName, HeaderValue, Method, header, uri::PathAndQuery};

use super::{
    Expectation, Flaw, Step,
    template::{Syntax, Variables, render},
};

const METHODS: [Method; 6] =
    [Method::GET, Method::HEAD, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];
/// These headers say how a request is framed, so a step may not set them.
const OURS: [HeaderName; 4] =
    [header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::CONNECTION, header::UPGRADE];

/// A step with its variables filled in.
#[derive(Clone, Debug)]
pub struct Request {
    pub method: Method,
    pub path: PathAndQuery,
    /// The content type, and the body.
    pub body: Option<(HeaderValue, String)>,
    pub headers: HeaderMap,
    expectation: Expectation,
}

impl Request {
    pub fn new(step: &Step, variables: Variables<'_>) -> Result<Self, Flaw> {
        let flaw = |field: &'static str| move |why: String| Flaw::new(field, why);
        let method =
            METHODS.into_iter().find(|method| method == step.method.as_deref().unwrap_or("GET"));
        let method = method.ok_or_else(|| {
            flaw("method")("must be GET, HEAD, POST, PUT, PATCH or DELETE".into())
        })?;
        let path = render(&step.path, Syntax::Url, variables).map_err(flaw("path"))?;
        let path =
            if path.starts_with('/') && !path.contains('#') { path.parse().ok() } else { None };
        let path = path
            .ok_or_else(|| flaw("path")("must begin with / and have no host, space or #".into()))?;
        let content_type = step.content_type.as_deref().unwrap_or("application/json");
        let header = HeaderValue::try_from(content_type)
            .map_err(|_| flaw("contentType")("must be a media type on one line".into()))?;
        let body = step.body.as_ref().map(|body| {
            let syntax = Syntax::of_body(content_type, body);
            let body = render(body, syntax, variables)?;
            if syntax == Syntax::Json
                && serde_json::from_str::<serde::de::IgnoredAny>(&body).is_err()
            {
                return Err("is not JSON; correct it, or set contentType".into());
            }
            Ok((header, body))
        });
        let mut headers = HeaderMap::new();
        for (name, value) in &step.headers {
            let (name, value) = field(name, value, variables)
                .map_err(|why| Flaw::new(format!("headers.{name}"), why))?;
            headers.insert(name, value);
        }
        let expectation = Expectation::new(step, variables)?;
        Ok(Self {
            method,
            path,
            body: body.transpose().map_err(flaw("body"))?,
            headers,
            expectation,
        })
    }

    pub fn expectation(&self) -> &Expectation {
        &self.expectation
    }
}

fn field(
    name: &str,
    template: &str,
    variables: Variables<'_>,
) -> Result<(HeaderName, HeaderValue), String> {
    let name = HeaderName::try_from(name).map_err(|_| "is not the name of a header")?;
    if name == header::CONTENT_TYPE {
        return Err("is set by contentType".into());
    } else if OURS.contains(&name) {
        return Err("is set for each request; remove it".into());
    }
    let value = HeaderValue::try_from(render(template, Syntax::Text, variables)?);
    Ok((name, value.map_err(|_| "must be one line of text")?))
}
