# The answers in survival.json. Run as: Rscript tests/reference/survival.R > tests/reference/survival.json
# tests/survival_data.py adds the same columns to the same data.
suppressMessages({library(survival); library(survey)})
extend <- function(d) { i <- seq_len(nrow(d)) - 1; d$w <- 0.5 + (i %% 7) / 3; d$site <- i %% 23; d }
lung <- extend(survival::lung); lung$died <- as.numeric(lung$status == 2)
lung$entry <- floor(lung$time * ((seq_len(nrow(lung)) - 1) %% 3) / 4)
lung$row <- seq_len(nrow(lung))
mgus <- extend(mgus2)
mgus$t <- with(mgus, ifelse(pstat == 1, ptime, futime))
mgus$why <- factor(with(mgus, ifelse(pstat == 1, 1, 2 * death)), 0:2)
mgus$entry <- floor(mgus$t * ((seq_len(nrow(mgus)) - 1) %% 3) / 4)
out <- list(); times <- c(180, 365)

curve <- function(f) { s <- summary(f, times = times); list(value = s$surv, se = s$std.err, lower = s$lower, upper = s$upper) }
plain <- survfit(Surv(time, died) ~ sex, lung, conf.type = "log-log")
table <- summary(plain, rmean = 500)$table
out$km <- list(
  plain = curve(plain),
  weighted = curve(survfit(Surv(time, died) ~ sex, lung, weights = w, robust = TRUE, id = row, conf.type = "log-log")),
  clustered = curve(survfit(Surv(time, died) ~ sex, lung, weights = w, cluster = site, conf.type = "log-log")),
  late = curve(survfit(Surv(entry, time, died) ~ sex, lung, weights = w, cluster = site, conf.type = "log-log")))
out$rmst <- list(value = table[, "rmean"], se = table[, "se(rmean)"])
out$median <- table[, c("median", "0.95LCL", "0.95UCL")]
s <- summary(plain); out$steps <- list(time = s$time, at_risk = s$n.risk, events = s$n.event, se = s$std.err)

incidence <- function(f) { s <- summary(f, times = c(60, 240)); list(value = s$pstate[, -1], se = s$std.err[, -1]) }
aj <- survfit(Surv(t, why) ~ sex, mgus)
out$aj <- list(
  plain = incidence(aj),
  weighted = incidence(survfit(Surv(t, why) ~ sex, mgus, weights = w)),
  late = incidence(survfit(Surv(entry, t, why) ~ sex, mgus, id = id)))
out$time_in_state <- summary(aj, rmean = 240)$table[, "rmean"]

design <- svydesign(~site, weights = ~w, data = lung)
km <- svykm(Surv(time, died) ~ 1, design)
out$svykm <- km$surv[findInterval(times, km$time)]
jackknife <- withReplicates(as.svrepdesign(design, type = "JK1", mse = TRUE), function(weights, data) {
  data$k <- weights; summary(survfit(Surv(time, died) ~ 1, data[weights > 0, ], weights = k), times = times)$surv })
out$survey_jackknife <- as.numeric(SE(jackknife))
km <- svykm(Surv(time, died) ~ 1, design, se = TRUE)
out$svykm_log_se <- sqrt(km$varlog[findInterval(times, km$time)])

for (ties in c("efron", "breslow")) {
  simple <- coxph(Surv(time, died) ~ age + factor(sex) + factor(pmin(ph.ecog, 2)), lung, ties = ties)
  zph <- sapply(c("km", "rank", "identity", "log"), function(g) cox.zph(simple, g)$table[, "chisq"], simplify = FALSE)
  late <- coxph(Surv(entry, time, died) ~ age + ph.karno + strata(sex), lung, ties = ties)
  new <- data.frame(age = c(50, 70), ph.karno = c(90, 70), sex = 1:2)
  d <- lung[!is.na(lung$ph.karno), ]
  # Each estimate as a function of the weights. Its derivative in a cluster's weight is that cluster's influence.
  estimates <- function(k) {
    d$k <- k
    f <- coxph(Surv(entry, time, died) ~ age + ph.karno + strata(sex), d, weights = k, ties = ties, model = TRUE,
               robust = FALSE, control = coxph.control(eps = 1e-12, toler.chol = 1e-13))
    b <- basehaz(f, centered = FALSE)
    H <- sapply(split(b, b$strata), function(s) s$hazard[findInterval(times, s$time)])
    mean_at <- function(karno, sex) drop(exp(-H[, sex] * rep(exp(d$age * coef(f)[1] + karno * coef(f)[2]), each = 2)) %*% k) / sum(k)
    c(H, summary(survfit(f, new, se.fit = FALSE), times = times)$surv, mean_at(60, d$sex), mean_at(90, d$sex),
      mean_at(d$ph.karno, rep(1, nrow(d))), mean_at(d$ph.karno, rep(2, nrow(d))))
  }
  influence <- sapply(0:22, function(g) { h <- 1e-4 * (d$site == g); (estimates(d$w * (1 + h)) - estimates(d$w * (1 - h))) / 2e-4 })
  out$cox[[ties]] <- list(
    zph = zph, zph_late = cox.zph(late)$table[, "chisq"], risk = predict(late, new, type = "risk", reference = "zero"),
    model_se = summary(survfit(late, new), times = times)$std.err,
    value = estimates(d$w), se = sqrt(rowSums(influence^2)))
}
cat(jsonlite::toJSON(out, digits = 12))
