"""Times to an event: Cox's model, and curves without a model.

Both read their outcome by `follow_up`, and find who is at risk by `risk_sets`.

- `kaplan_meier.survival` returns `curves.SurvivalCurves`, which holds a `product_limit` for each group.
- `cox` poses the equations of `cox_system`, and `cox_search` solves them. Its result's curves are made in
  `cox_curves` from `cox_baseline`, and its test of proportional hazards in `cox_proportional`.
"""
