# Argo CD's health check for all our kinds, as a patch of its ConfigMap:
#
#   kubectl --namespace argocd patch configmap argocd-cm --patch-file argocd-health.yaml
data:
  resource.customizations.health.apps.kruise.io_WorkloadSpread: &check |
    local status = obj.status or {}
    local generation = obj.metadata.generation
    local isOnItsWay = {Progressing = true, WaitingForDependency = true, Syncing = true, PodsNotReady = true, Restarting = true}
    for _, condition in ipairs(status.conditions or {}) do
      if condition.type == "Ready" and condition.observedGeneration == generation then
        local health = "Degraded"
        if condition.status == "True" then
          health = "Healthy"
        elseif isOnItsWay[condition.reason] then
          health = "Progressing"
        end
        return {status = health, message = condition.reason .. ": " .. (condition.message or "")}
      end
    end
    -- Kruise's CRD keeps no conditions, so there a spread is healthy once its pods are counted.
    if status.conditions == nil and status.observedGeneration == generation then
      return {status = "Healthy"}
    end
    return {status = "Progressing", message = "The controller has yet to look at this generation"}
  resource.customizations.health.workloadspread.io_SpreadPolicy: *check
  resource.customizations.health.workloadspread.io_Rebalancer: *check
  resource.customizations.health.workloadspread.io_StatefulGrid: *check
  resource.customizations.health.workloadspread.io_ConfigSync: *check
