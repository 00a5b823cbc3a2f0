use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceConversion, CustomResourceDefinition, CustomResourceDefinitionVersion, JSON,
    JSONSchemaProps, JSONSchemaPropsOrArray,
};
use kube_core::CustomResourceExt;
use serde_json::json;

use super::{UNOBSERVED, WorkloadSpread};

/// The CRD. Both versions share one schema, so no read depends on a conversion webhook.
pub fn crd() -> CustomResourceDefinition {
    let mut crd = crd_of::<WorkloadSpread>();
    let beta = crd.spec.versions.first().map(|alpha| CustomResourceDefinitionVersion {
        name: "v1beta1".into(),
        storage: false,
        ..alpha.clone()
    });
    crd.spec.versions.extend(beta);
    crd.spec.conversion = Some(CustomResourceConversion { strategy: "None".into(), webhook: None });
    crd
}

/// A kind's CRD, with `null` removed from every enum. schemars lists `null` as a variant of an
/// optional enum, and kubectl refuses a List that contains such a CRD.
pub(crate) fn crd_of<K: CustomResourceExt>() -> CustomResourceDefinition {
    let mut crd = K::crd();
    let schemas = crd.spec.versions.iter_mut().filter_map(|version| version.schema.as_mut());
    for schema in schemas.filter_map(|schema| schema.open_api_v3_schema.as_mut()) {
        drop_null_variants(schema);
        default_to_unobserved(schema);
    }
    crd
}

/// Helm and Flux take an object without an `observedGeneration` for ready. With this default they wait
/// until the controller has looked at it.
fn default_to_unobserved(schema: &mut JSONSchemaProps) -> Option<()> {
    let status = schema.properties.as_mut()?.get_mut("status")?;
    status.default = Some(JSON(json!({"observedGeneration": UNOBSERVED})));
    status.properties.as_mut()?.get_mut("observedGeneration")?.default =
        Some(JSON(json!(UNOBSERVED)));
    Some(())
}

fn drop_null_variants(schema: &mut JSONSchemaProps) {
    if let Some(variants) = &mut schema.enum_ {
        variants.retain(|variant| !variant.0.is_null());
        // If the field is not nullable, the API server drops a null value. Otherwise it would
        // refuse the null for not being a variant.
        schema.nullable = None;
    }
    schema.properties.iter_mut().flatten().for_each(|(_, field)| drop_null_variants(field));
    if let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut schema.items {
        drop_null_variants(item);
    }
}
