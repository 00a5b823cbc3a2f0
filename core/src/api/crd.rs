use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceConversion, CustomResourceDefinition, CustomResourceDefinitionVersion,
};
use kube_core::CustomResourceExt;

use super::WorkloadSpread;

/// The CRD. Both versions share one schema, so no read depends on a conversion webhook.
pub fn crd() -> CustomResourceDefinition {
    let mut crd = WorkloadSpread::crd();
    let beta = crd.spec.versions.first().map(|alpha| CustomResourceDefinitionVersion {
        name: "v1beta1".into(),
        storage: false,
        ..alpha.clone()
    });
    crd.spec.versions.extend(beta);
    crd.spec.conversion = Some(CustomResourceConversion { strategy: "None".into(), webhook: None });
    crd
}
