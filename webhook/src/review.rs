//! The AdmissionReview wire format.
//!
//! kube has these types too, but they build every object in full and send patches as an array of
//! numbers. Most pods are not ours, and for those we read only the metadata.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use spread_core::api::marks;

const API_VERSION: &str = "admission.k8s.io/v1";
const KIND: &str = "AdmissionReview";

#[derive(Clone, Copy, Debug)]
pub enum Route {
    MutatePod,
    ValidatePod,
    ValidateSpread,
    ValidateExtension,
    Guard,
    Disown,
}

impl Route {
    pub const ALL: [Self; 6] = [
        Self::MutatePod,
        Self::ValidatePod,
        Self::ValidateSpread,
        Self::ValidateExtension,
        Self::Guard,
        Self::Disown,
    ];

    pub fn path(self) -> &'static str {
        match self {
            Self::MutatePod => "/mutate-pod",
            Self::ValidatePod => "/validate-pod",
            Self::ValidateSpread => "/validate-workloadspread",
            Self::ValidateExtension => "/validate-extension",
            Self::Guard => "/guard",
            Self::Disown => "/release",
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an AdmissionReview")]
struct Review<'a> {
    api_version: String,
    kind: String,
    #[serde(borrow)]
    request: Request<'a>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an admission request")]
pub struct Request<'a> {
    pub uid: String,
    pub kind: Kind,
    pub operation: Operation,
    #[serde(default)]
    pub sub_resource: String,
    #[serde(default)]
    pub namespace: String,
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub dry_run: bool,
    #[serde(borrow)]
    pub object: Option<&'a RawValue>,
    #[serde(borrow)]
    pub old_object: Option<&'a RawValue>,
}

#[derive(Debug, Deserialize)]
pub struct Kind {
    pub kind: String,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "UPPERCASE")]
pub enum Operation {
    Create,
    Update,
    Delete,
    Connect,
}

impl<'a> Request<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Self, String> {
        if body.is_empty() {
            return Err(format!("the body is empty; send an {KIND}"));
        }
        let review: Review<'_> = serde_json::from_slice(body)
            .map_err(|error| format!("the body is not an {KIND}: {error}"))?;
        if (review.api_version.as_str(), review.kind.as_str()) != (API_VERSION, KIND) {
            return Err(format!("the body must have apiVersion {API_VERSION} and kind {KIND}"));
        }
        Ok(review.request)
    }

    /// The answer to the controller's probe, or `None` for any other request. The probe is a dry run
    /// that only tests whether the API server can call us.
    pub fn answer_probe(&self) -> Option<Outcome> {
        (self.dry_run && self.kind.kind == "Lease").then(|| match self.name.as_str() {
            marks::PROBE_TO_REFUSE => Err(Refusal::forbidden("as the probe asked".into())),
            _ => Ok(Admitted::Unrelated(None)),
        })
    }

    pub fn expect_kind(&self, expected: &[&str]) -> Result<(), Refusal> {
        if expected.contains(&self.kind.kind.as_str()) {
            return Ok(());
        }
        let (expected, kind) = (expected.join(" or "), &self.kind.kind);
        Err(Refusal::malformed(format!("this path reviews kind {expected}, not {kind:?}")))
    }

    pub fn object<T: Deserialize<'a>>(&self) -> Result<T, Refusal> {
        decode("object", self.object)
    }

    pub fn old_object<T: Deserialize<'a>>(&self) -> Result<T, Refusal> {
        decode("oldObject", self.old_object)
    }
}

fn decode<'a, T: Deserialize<'a>>(field: &str, raw: Option<&'a RawValue>) -> Result<T, Refusal> {
    let raw = raw.ok_or_else(|| Refusal::malformed(format!("request.{field} is missing")))?;
    serde_json::from_str(raw.get())
        .map_err(|error| Refusal::malformed(format!("request.{field} is malformed: {error}")))
}

/// How a request was admitted.
#[derive(Debug)]
pub enum Admitted {
    /// No spread applies, or there is nothing to check. The patch, if any, changes only metadata.
    Unrelated(Option<json_patch::Patch>),
    Placed(json_patch::Patch),
    /// No subset had room.
    Unplaced(json_patch::Patch),
    /// We had already placed the pod, and another webhook has changed it since.
    Reinvoked(Option<json_patch::Patch>),
    /// A deletion was noted for the ledger, or an object is valid. The strings are warnings.
    Accepted(Vec<String>),
    /// We could not do our part, but the request does not depend on it. The string is a warning.
    Unchecked(String),
}

#[derive(Debug)]
pub struct Refusal {
    pub code: u16,
    pub message: String,
}

impl Refusal {
    const TOO_MANY_REQUESTS: u16 = 429;

    pub fn is_deferral(&self) -> bool {
        self.code == Self::TOO_MANY_REQUESTS
    }

    pub fn malformed(message: String) -> Self {
        Self { code: 400, message }
    }

    /// The request is well formed, but is not allowed as things stand.
    pub fn forbidden(message: String) -> Self {
        Self { code: 403, message }
    }

    /// Defers an eviction with the code of a disruption budget, so that every evicting tool retries.
    pub fn deferred(message: String) -> Self {
        Self { code: Self::TOO_MANY_REQUESTS, message }
    }

    /// The caller should try again.
    pub fn unavailable(message: String) -> Self {
        Self { code: 503, message }
    }
}

pub type Outcome = Result<Admitted, Refusal>;

/// The AdmissionReview that answers a request.
pub fn answer(request: &Request<'_>, outcome: &Outcome) -> Value {
    let mut response = json!({"uid": request.uid, "allowed": outcome.is_ok()});
    match outcome {
        Ok(
            Admitted::Unrelated(Some(patch))
            | Admitted::Reinvoked(Some(patch))
            | Admitted::Placed(patch)
            | Admitted::Unplaced(patch),
        ) => {
            response["patchType"] = json!("JSONPatch");
            response["patch"] = json!(BASE64_STANDARD.encode(patch.to_string()));
        }
        Ok(Admitted::Unchecked(warning)) => response["warnings"] = json!([warning]),
        Ok(Admitted::Accepted(warnings)) if !warnings.is_empty() => {
            response["warnings"] = json!(warnings)
        }
        Ok(Admitted::Unrelated(None) | Admitted::Reinvoked(None) | Admitted::Accepted(_)) => {}
        // Some clients go by the reason, and not by the code.
        Err(refusal @ Refusal { code, message }) if refusal.is_deferral() => {
            response["status"] =
                json!({"code": code, "reason": "TooManyRequests", "message": message})
        }
        Err(Refusal { code, message }) => {
            response["status"] = json!({"code": code, "message": message})
        }
    }
    json!({"apiVersion": API_VERSION, "kind": KIND, "response": response})
}
