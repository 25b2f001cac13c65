# Fits every family with glmmTMB on seeded synthetic data, and writes the data and the answers
# to families.json beside this file. Needs glmmTMB, mgcv and jsonlite.
#
#   Rscript tests/oracles/families.R

suppressPackageStartupMessages({
  library(glmmTMB)
  library(mgcv)
})
set.seed(20240)

# 16 sites at 8 times, visited twice, with a sixth of the visits lost and the rest shuffled.
sites <- data.frame(site = 1:16, east = round(runif(16, 0, 10), 1), north = round(runif(16, 0, 10), 1))
d <- merge(expand.grid(site = 1:16, time = 1:8, visit = 1:2), sites)
d <- d[sample(nrow(d), 215), c("site", "time", "east", "north")]
n <- nrow(d)
d$x <- round(rnorm(n), 2)
d$team <- sample(9, n, replace = TRUE)
d$n <- sample(4:25, n, replace = TRUE)
d$w <- sample(c(0.5, 1, 2.5), n, replace = TRUE)
d$effort <- round(runif(n, 0.5, 2), 2)

space <- exp(-as.matrix(dist(sites[-1])) / 2.5)
lag <- 0.6^abs(outer(1:8, 1:8, "-"))
field <- t(chol(space)) %*% matrix(rnorm(128), 16) %*% chol(lag)
u <- 0.4 * d$x + 0.7 * field[cbind(d$site, d$time)] + 0.4 * rnorm(9)[d$team]
mu <- exp(1.3 + u)
p <- plogis(-0.2 + u)
kept <- rbinom(n, 1, 0.75)
present <- rbinom(n, 1, plogis(0.7 + 1.5 * u))

d$real <- round(6 + u + rnorm(n, sd = 0.5), 3)
d$heavy <- round(6 + 2 * u + 1.2 * rt(n, 3), 3)
d$count <- rpois(n, mu * d$effort)
d$many <- rpois(n, 20 + 4 * u)
d$nb2 <- rnbinom(n, mu = mu, size = 3)
d$nb1 <- rnbinom(n, mu = mu, size = mu / 1.5)
d$zip <- kept * rpois(n, 2 * mu)
d$zinb2 <- kept * rnbinom(n, mu = 3 * mu, size = 5)
d$zinb1 <- kept * rnbinom(n, mu = 4 * mu, size = 4 * mu / 1.5)
d$binary <- present
d$hits <- rbinom(n, d$n, p)
d$rare <- rbinom(n, d$n, exp(-2.2 + 0.5 * u))
d$clumped <- rbinom(n, d$n, rbeta(n, 8 * p, 8 * (1 - p)))
d$share <- signif(rbeta(n, 15 * p, 15 * (1 - p)), 4)
d$amount <- signif(rgamma(n, 4, 4 / mu), 4)
d$wait <- signif(rgamma(n, 20, 20 * (1 + 0.2 * u)), 4)
d$skewed <- signif(mu * rlnorm(n, -0.125, 0.5), 4)
d$catch <- signif(rTweedie(mu, 1.4, 2), 4)
d$delta <- present * d$amount
d$nb2many <- rnbinom(n, mu = (5 + u)^2, size = 10)

frame <- transform(d,
  site = factor(site), step = factor(time), team = factor(team), place = numFactor(east, north)
)
terms <- list(
  group = c("(1 | team)", "(1 | team)"),
  series = c("iid(site):ar1(time) + (1 | team)", "ar1(step + 0 | site) + (1 | team)"),
  maps = c("exponential(east, north):iid(time)", "exp(place + 0 | step)")
)
families <- list(
  gaussian = gaussian, student = t_family, poisson = poisson, nbinom2 = nbinom2, nbinom1 = nbinom1,
  binomial = binomial, betabinomial = betabinomial, beta = beta_family, gamma = Gamma,
  tweedie = glmmTMB::tweedie, lognormal = gaussian
)

# kronfit's lognormal is a normal model of log y, whose intercept is larger by half the residual
# variance. glmmTMB's own lognormal holds the variance of y constant, which is another model.
answer <- function(family, link, y, term, fixed, trials, weights, reml, data) {
  base <- sub("^zi", "", family)
  left <- if (base == "lognormal") sprintf("log(%s)", y) else y
  if (!is.null(trials)) left <- sprintf("cbind(%s, %s - %s)", y, trials, y)
  data$prior <- if (is.null(weights)) 1 else data[[weights]]
  start <- if (link %in% c("identity", "sqrt", "inverse") && base != "lognormal") {
    list(beta = c(make.link(link)$linkfun(mean(data[[y]])), 0))
  } else if (link == "log" && base == "binomial") {
    list(beta = c(-2, 0), theta = -2)
  }
  if (link == "inverse") start$theta <- -3
  fit <- glmmTMB(
    as.formula(paste(left, "~", fixed, "+", terms[[term]][2])), data,
    family = do.call(families[[base]], list(link = if (base == "lognormal") "identity" else link)),
    ziformula = if (base == family) ~0 else ~1, weights = prior, REML = reml, start = start
  )
  stopifnot(fit$sdr$pdHess, max(abs(fit$sdr$gradient.fixed)) < 0.02)
  out <- list(
    loglik = -fit$fit$objective, coef = unname(fixef(fit)$cond),
    se = unname(sqrt(diag(vcov(fit)$cond)))
  )
  squared <- base %in% c("gaussian", "student", "gamma", "lognormal")
  if (!base %in% c("poisson", "binomial")) out$values$dispersion <- sigma(fit)^(1 + squared)
  if (base == "tweedie") out$values$power <- unname(family_params(fit))
  if (base == "student") out$values$df <- unname(family_params(fit))
  if (base != family) out$values$zero <- unname(plogis(fixef(fit)$zi))
  if (base == "lognormal") {
    out$loglik <- out$loglik - sum(data$prior * log(data[[y]]))
    out$coef[1] <- out$coef[1] + sigma(fit)^2 / 2
    slope <- c(1, 0, sigma(fit)^2) # in the intercept, the slope and log sigma
    out$se[1] <- sqrt(drop(slope %*% fit$sdr$cov.fixed[1:3, 1:3] %*% slope))
  }
  out
}

case <- function(family, link, y, term, fixed = "x", trials = NULL, weights = NULL, reml = FALSE) {
  message(family, " ", link, " ", term)
  parts <- if (startsWith(family, "delta_")) {
    list(
      answer("binomial", "logit", "binary", term, fixed, NULL, weights, reml, frame),
      answer(sub("delta_", "", family), link, y, term, fixed, NULL, weights, reml, frame[frame[[y]] > 0, ])
    )
  } else {
    list(answer(family, link, y, term, fixed, trials, weights, reml, frame))
  }
  options <- list(family = family, link = link, trials = trials, weights = weights, reml = reml)
  list(
    formula = paste(y, "~", fixed, "+", terms[[term]][1]),
    options = Filter(Negate(is.null), options), parts = parts
  )
}

exposure <- "x + offset(log(effort))"
cases <- list(
  case("gaussian", "identity", "real", "series"),
  case("gaussian", "identity", "real", "maps"),
  case("gaussian", "identity", "real", "series", reml = TRUE),
  case("gaussian", "identity", "real", "group", weights = "w"),
  case("gaussian", "log", "real", "series"),
  case("gaussian", "inverse", "real", "group"),
  case("student", "identity", "heavy", "series"),
  case("student", "identity", "heavy", "group"),
  case("poisson", "log", "count", "series", exposure),
  case("poisson", "log", "count", "maps", exposure),
  case("poisson", "log", "count", "series", exposure, reml = TRUE),
  case("poisson", "log", "count", "series", exposure, weights = "w"),
  case("poisson", "identity", "many", "group"),
  case("poisson", "sqrt", "many", "maps"),
  case("nbinom2", "log", "nb2", "series"),
  case("nbinom2", "log", "nb2", "maps", weights = "w"),
  case("nbinom2", "sqrt", "nb2many", "group"),
  case("nbinom1", "log", "nb1", "series"),
  case("nbinom1", "log", "nb1", "maps"),
  case("zipoisson", "log", "zip", "series"),
  case("zinbinom2", "log", "zinb2", "maps"),
  case("zinbinom1", "log", "zinb1", "series"),
  case("binomial", "logit", "binary", "maps"),
  case("binomial", "logit", "hits", "series", trials = "n"),
  case("binomial", "logit", "hits", "group", trials = "n", weights = "w"),
  case("binomial", "probit", "hits", "series", trials = "n"),
  case("binomial", "cloglog", "hits", "maps", trials = "n"),
  case("binomial", "log", "rare", "group", trials = "n"),
  case("betabinomial", "logit", "clumped", "series", trials = "n"),
  case("betabinomial", "probit", "clumped", "maps", trials = "n"),
  case("beta", "logit", "share", "series"),
  case("beta", "cloglog", "share", "maps"),
  case("gamma", "log", "amount", "series"),
  case("gamma", "inverse", "wait", "group"),
  case("gamma", "identity", "wait", "group"),
  case("lognormal", "log", "skewed", "series"),
  case("tweedie", "log", "catch", "series"),
  case("tweedie", "log", "catch", "maps", weights = "w"),
  case("delta_gamma", "log", "delta", "maps"),
  case("delta_lognormal", "log", "delta", "group")
)

density <- expand.grid(y = c(0, 0.02, 1.3, 45), power = c(1.01, 1.05, 1.5, 1.95, 1.99), phi = c(0.05, 4))
density$log_density <- with(density, mapply(function(y, p, phi) ldTweedie(y, 2, p, phi)[1], y, power, phi))

versions <- sapply(c("glmmTMB", "TMB", "mgcv"), function(p) format(packageVersion(p)), simplify = FALSE)
json <- function(x) jsonlite::toJSON(x, auto_unbox = TRUE, digits = I(12), dataframe = "columns")
lines <- function(x) paste(x, collapse = ",\n")
rownames(d) <- NULL
folder <- dirname(sub("--file=", "", grep("--file=", commandArgs(), value = TRUE)))
writeLines(
  sprintf(
    '{"versions": %s,\n"tweedie_at_mean_2": %s,\n"cases": [\n%s],\n"data": {\n%s}}',
    json(versions), json(density), lines(sapply(cases, json)),
    lines(sprintf('"%s": %s', names(d), sapply(d, json)))
  ),
  file.path(folder, "families.json")
)
