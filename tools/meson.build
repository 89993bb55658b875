explain_engine = executable('explain_engine', 'explainer/engine.cpp', dependencies: [own_dep, json_dep])
