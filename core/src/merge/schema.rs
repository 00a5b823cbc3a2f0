//! Which lists of a pod merge, and by what key. All others are replaced.

/// The parts of a pod that hold, or lead to, a list that merges.
#[derive(Clone, Copy, Debug)]
pub enum Schema {
    Pod,
    Metadata,
    Spec,
    Container,
    Volume,
    EphemeralVolume,
    ClaimTemplate,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    Replace,
    /// A set of scalars.
    Union,
    /// A list of objects. Two objects are the same item if they have the same value in this field.
    Keyed(&'static str),
}

impl Schema {
    /// The schema of a field, or of its items.
    pub fn child(self, field: &str) -> Self {
        match (self, field) {
            (Self::Pod | Self::ClaimTemplate, "metadata") => Self::Metadata,
            (Self::Pod, "spec") => Self::Spec,
            (Self::Spec, "containers" | "initContainers" | "ephemeralContainers") => {
                Self::Container
            }
            (Self::Spec, "volumes") => Self::Volume,
            (Self::Volume, "ephemeral") => Self::EphemeralVolume,
            (Self::EphemeralVolume, "volumeClaimTemplate") => Self::ClaimTemplate,
            _ => Self::Other,
        }
    }

    pub fn strategy(self, field: &str) -> Strategy {
        Strategy::Keyed(match (self, field) {
            (Self::Metadata, "finalizers") => return Strategy::Union,
            (Self::Metadata, "ownerReferences") => "uid",
            (Self::Spec, "containers" | "initContainers" | "ephemeralContainers" | "volumes")
            | (Self::Spec, "imagePullSecrets" | "schedulingGates" | "resourceClaims")
            | (Self::Container, "env") => "name",
            (Self::Spec, "hostAliases") => "ip",
            (Self::Spec, "topologySpreadConstraints") => "topologyKey",
            (Self::Container, "ports") => "containerPort",
            (Self::Container, "volumeMounts") => "mountPath",
            (Self::Container, "volumeDevices") => "devicePath",
            _ => return Strategy::Replace,
        })
    }
}
